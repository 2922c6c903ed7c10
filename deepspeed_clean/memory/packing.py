"""Moving tensors to storages of their own, with a low peak and few gaps between them.

A tensor moves by assignment to its `data`, so it keeps its identity and is valid at every moment.
"""

import contextlib
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from itertools import filterfalse
from typing import Any

import torch

from .._compat import accelerator, pytorch
from .._compat.accelerator import HOST
from . import caches, paging, room

# Sizes in PyTorch's CUDA allocator: blocks are multiples of the first, and those above the second share a pool.
_BLOCK = 512
_SMALL = 2**20

# Gaps worth a repacking: above this share of the weights, plus this many bytes.
_GAP_SHARE = 0.05
_GAP_BYTES = 8 * 2**20


def _rounded(nbytes: int) -> int:
    return -(-nbytes // _BLOCK) * _BLOCK


def prepare(sizes: Iterable[int], device: torch.device) -> None:
    """Leave one free segment in the cache, from which allocations of these sizes are then cut back to back.

    Left to itself the allocator puts tensors of 1 to 10 MiB in segments of 20 MiB, and can waste a third of each.
    """
    total = sum(_rounded(size) for size in sizes if size > _SMALL)
    if device.type == "cuda" and total:
        # The allocator splits a block only if over 1 MiB remains. Without the segment the tensors may still fit.
        with contextlib.suppress(torch.OutOfMemoryError):
            torch.empty(total + _SMALL + _BLOCK, dtype=torch.uint8, device=device)


def move(tensors: Sequence[torch.Tensor], device: torch.device, advance: Callable[[int], object] = int) -> None:
    """Give each tensor a new, unpinned storage on the device. `advance` is told the bytes of each."""
    prepare((tensor.nbytes for tensor in tensors), device)
    copies: Iterable[torch.Tensor] = (torch.empty_like(t.data, device=device, pin_memory=False) for t in tensors)
    if device == HOST and any(tensor.device != HOST for tensor in tensors):
        copies = paging.paged_in(copies)
    for copy, tensor in zip(copies, tensors, strict=True):
        tensor.data = copy.copy_(tensor.data)
        advance(tensor.nbytes)


def is_borrowed(tensor: torch.Tensor) -> bool:
    """Whether the tensor keeps more alive than itself, or keeps memory pinned."""
    return tensor.untyped_storage().nbytes() > tensor.nbytes or accelerator.is_pinned(tensor)


def _headroom(device: torch.device, ceiling: int) -> int:
    return min(ceiling - torch.cuda.memory_allocated(device), room.on_device(device)) - 2 * _SMALL


def separate(views: Sequence[torch.Tensor], device: torch.device, ceiling: int) -> bool:
    """Copy views out of the buffers that they share on the device; False, with nothing done, if there is no room.

    A buffer is freed only with its last view. What would push a GPU's use above `ceiling` waits on the host.
    """
    if device.type != "cuda":
        fits = device != HOST or sum(view.nbytes for view in views) <= room.for_this_rank()
        if fits:
            move(views, device)
        return fits
    direct: list[torch.Tensor] = []
    detour: list[torch.Tensor] = []
    headroom = _headroom(device, ceiling)
    for view in views:
        headroom -= _rounded(view.nbytes)
        (direct if headroom >= 0 else detour).append(view)
    if detour and sum(view.nbytes for view in detour) > room.for_this_rank():
        return False
    move(detour, HOST)
    move(direct, device)
    if detour:
        accelerator.empty_cache()
        move(detour, device)
    return True


def _stranded(tensors: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """The tensors to move so that segments with large gaps can be freed; none if the gaps are small."""
    tolerated = _GAP_SHARE * sum(tensor.nbytes for tensor in tensors) + _GAP_BYTES
    if torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device) <= tolerated:
        return []
    movable = {
        tensor.data_ptr(): tensor
        for tensor in tensors
        if tensor.nbytes == tensor.untyped_storage().nbytes() and pytorch.is_sole_user_of_storage(tensor)
    }
    addresses, gaps = _alone_in_gappy_segments(torch.cuda.memory_snapshot(), movable)
    return [movable[address] for address in addresses] if gaps > tolerated else []


def _alone_in_gappy_segments(segments: Iterable[Mapping[str, Any]], movable: Container[int]) -> tuple[list[int], int]:
    """The blocks whose moving would free such segments, and the gaps in those.

    A private pool keeps its segments, and a CUDA graph may have their addresses built in. A segment with no block in
    use is one that emptying the cache could not return, so moving tensors will not either.
    """
    found, gaps = [], 0
    for segment in filterfalse(caches.is_private, segments):
        used = [block["address"] for block in segment["blocks"] if block["state"] != "inactive"]
        gap = segment["total_size"] - segment["active_size"]
        if used and gap > _GAP_SHARE * segment["total_size"] and all(address in movable for address in used):
            found += used
            gaps += gap
    return found, gaps


def close_gaps(tensors: Sequence[torch.Tensor], device: torch.device, ceiling: int) -> None:
    """Repack the tensors that alone keep half-empty CUDA segments reserved. The cache must be empty, and ends so."""
    if device.type != "cuda" or torch.cuda.get_allocator_backend() != "native":
        return
    stranded = _stranded([t for t in tensors if t.device == device and t.numel() and pytorch.is_ordinary(t)], device)
    total = sum(_rounded(tensor.nbytes) for tensor in stranded)
    if not stranded:
        return
    # All must leave before any returns, or the allocator would fill the old gaps with the new copies.
    if total <= _headroom(device, ceiling):
        _park_on_device(stranded, total, device)
    elif total <= room.for_this_rank():
        move(stranded, HOST)
    else:
        return
    accelerator.empty_cache()
    move(stranded, device)
    accelerator.synchronize()
    accelerator.empty_cache()


def _park_on_device(tensors: Sequence[torch.Tensor], total: int, device: torch.device) -> None:
    with torch.cuda.stream(torch.cuda.Stream(device)):  # Another stream's allocations come from other segments.
        buffer = torch.empty(total, dtype=torch.uint8, device=device)
    start = 0
    for tensor in tensors:
        slot = buffer[start : start + tensor.nbytes].view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
        tensor.data = slot.copy_(tensor.data)
        start += _rounded(tensor.nbytes)
