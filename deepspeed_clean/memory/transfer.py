"""Moving tensors between the host and the device, so that they keep their identity and lie close together."""

import contextlib
from collections.abc import Callable, Iterable, Sequence

import torch

from .copying import Copier

# Sizes in PyTorch's CUDA allocator: blocks are multiples of the first, and those above the second share a pool.
_BLOCK = 512
SMALL = 2**20


def move(
    tensors: Sequence[torch.Tensor],
    device: torch.device,
    advance: Callable[[int], object] = int,
    copier: Copier | None = None,
) -> None:
    """Give each tensor a new, unpinned storage on the device. `advance` is told the bytes of each."""
    reserve((tensor.nbytes for tensor in tensors), device)
    slots = (torch.empty_like(tensor.data, device=device, pin_memory=False) for tensor in tensors)
    move_into(tensors, slots, advance, copier)


def move_into(
    tensors: Sequence[torch.Tensor],
    slots: Iterable[torch.Tensor],
    advance: Callable[[int], object] = int,
    copier: Copier | None = None,
) -> None:
    """A tensor moves by assignment to its `data`, so it keeps its identity and is valid at every moment."""
    with Copier() as own:
        for filled, tensor in zip((copier or own).copy(zip(slots, tensors, strict=True)), tensors, strict=True):
            tensor.data = filled
            advance(tensor.nbytes)


def block_size(nbytes: int) -> int:
    return -(-nbytes // _BLOCK) * _BLOCK


def reserve(sizes: Iterable[int], device: torch.device) -> None:
    """Leave one free segment in the cache, from which allocations of these sizes are then cut back to back.

    Left to itself the allocator puts tensors of 1 to 10 MiB in segments of 20 MiB, and can waste a third of each.
    """
    total = sum(block_size(size) for size in sizes if size > SMALL)
    if device.type == "cuda" and total:
        # The allocator splits a block only if over 1 MiB remains. Without the segment the tensors may still fit.
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            torch.empty(total + SMALL + _BLOCK, dtype=torch.uint8, device=device)
