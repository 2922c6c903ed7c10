"""Giving tensors storages of their own, with a low peak and few gaps between them."""

from collections.abc import Container, Iterable, Sequence
from itertools import accumulate, filterfalse

import torch

from .._compat import HOST, accelerator, cuda_allocator, pytorch
from ..memory import available, caches, capacity
from ..memory.copying import SMALL, block_size, move, move_into

# Gaps worth a repacking: above this share of the weights, plus this many bytes.
_GAP_SHARE = 0.05
_GAP_BYTES = 8 * 2**20


def is_borrowed(tensor: torch.Tensor) -> bool:
    """Return whether the tensor keeps more alive than itself, or keeps memory pinned."""
    return tensor.untyped_storage().nbytes() > tensor.nbytes or accelerator.is_pinned(tensor)


def _headroom(device: torch.device, ceiling: int) -> int:
    return min(ceiling - torch.cuda.memory_allocated(device), available.on_device(device)) - 2 * SMALL


def separate(views: Sequence[torch.Tensor], device: torch.device, ceiling: int) -> bool:
    """Copy views out of the buffers that they share on the device; False, with nothing done, if there is no room.

    A buffer is freed only with its last view. What would push a GPU's use above `ceiling` waits on the host.
    """
    if device.type != "cuda":
        fits = device != HOST or capacity.fits_on_host(sum(view.nbytes for view in views))
        if fits:
            move(views, device)
        return fits
    direct: list[torch.Tensor] = []
    detour: list[torch.Tensor] = []
    headroom = _headroom(device, ceiling)
    for view in views:
        headroom -= block_size(view.nbytes)
        (direct if headroom >= 0 else detour).append(view)
    if detour and not capacity.fits_on_host(sum(view.nbytes for view in detour)):
        return False
    move(detour, HOST)
    move(direct, device)
    if detour:
        caches.empty_device_cache()  # A cuBLAS workspace may keep a large segment, and the copies would half fill it.
        move(detour, device)
    return True


def _stranded(tensors: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """Return the tensors to move so that segments with large gaps can be freed; none if the gaps are small."""
    tolerated = _GAP_SHARE * sum(tensor.nbytes for tensor in tensors) + _GAP_BYTES
    if torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device) <= tolerated:
        return []
    movable = {
        tensor.data_ptr(): tensor
        for tensor in tensors
        if tensor.nbytes == tensor.untyped_storage().nbytes() and pytorch.is_sole_user_of_storage(tensor)
    }
    addresses, gaps = _alone_in_gappy_segments(cuda_allocator.snapshot(), movable)
    return [movable[address] for address in addresses] if gaps > tolerated else []


def _alone_in_gappy_segments(
    segments: Iterable[cuda_allocator.RawSegment], movable: Container[int]
) -> tuple[list[int], int]:
    """Return the blocks whose moving would free such segments, and the gaps in those.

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
    total = sum(block_size(tensor.nbytes) for tensor in stranded)
    if not stranded:
        return
    # All must leave before any returns, or the allocator would fill the old gaps with the new copies.
    if total <= _headroom(device, ceiling):
        _park_on_device(stranded, total, device)
    elif capacity.fits_on_host(total):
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
    starts = accumulate((block_size(tensor.nbytes) for tensor in tensors), initial=0)
    slots = (buffer[start : start + t.nbytes].view(t.dtype) for t, start in zip(tensors, starts, strict=False))
    move_into(tensors, (slot.as_strided(t.shape, t.stride()) for slot, t in zip(slots, tensors, strict=True)))
