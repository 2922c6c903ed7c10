"""Copying between the host and the device. `copy` is the one loop, for moving tensors and for the gather.

A copy from a GPU into new memory spends nine tenths of its time on page faults. `paged_in` takes them ahead of the
copy, on several threads and on huge pages where the kernel has them.
"""

import contextlib
import ctypes
import mmap
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise

import torch

from .._compat import HOST
from ..ranks import hosts

# Sizes in PyTorch's CUDA allocator: blocks are multiples of the first, and those above the second share a pool.
_BLOCK = 512
SMALL = 2**20
_HUGE_PAGE = 2 * 2**20
_PIECE = 4 * _HUGE_PAGE
_AHEAD = 256 * 2**20
_MOST_THREADS = 8
_MADV_POPULATE_WRITE = 23  # Since Linux 5.14. An older kernel refuses it, and the copy takes the faults itself.


def copy(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> Iterator[torch.Tensor]:
    """Takes pairs of a target and a source as late as possible, and yields each target when it has been filled."""
    return (target.copy_(source.data) for target, source in pairs)


def move(tensors: Sequence[torch.Tensor], device: torch.device, advance: Callable[[int], object] = int) -> None:
    """Give each tensor a new, unpinned storage on the device. `advance` is told the bytes of each."""
    reserve((tensor.nbytes for tensor in tensors), device)
    slots: Iterable[torch.Tensor] = (torch.empty_like(t.data, device=device, pin_memory=False) for t in tensors)
    is_download = device == HOST and any(tensor.device != HOST for tensor in tensors)
    move_into(tensors, paged_in(slots) if is_download else slots, advance)


def move_into(
    tensors: Sequence[torch.Tensor], slots: Iterable[torch.Tensor], advance: Callable[[int], object] = int
) -> None:
    """A tensor moves by assignment to its `data`, so it keeps its identity and is valid at every moment."""
    for filled, tensor in zip(copy(zip(slots, tensors, strict=True)), tensors, strict=True):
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


def paged_in(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Yield each of these new host tensors when its pages exist. Later ones are taken and prepared meanwhile."""
    threads = min(len(os.sched_getaffinity(0)) // hosts.ranks_here(), _MOST_THREADS)
    queue: deque[tuple[torch.Tensor, list[Future[None]]]] = deque()
    waiting = 0
    with ThreadPoolExecutor(max(threads, 1)) as pool:
        for tensor in tensors:
            queue.append((tensor, _submit(pool, tensor)))
            waiting += tensor.nbytes
            while waiting > _AHEAD:
                waiting -= queue[0][0].nbytes
                yield _when_ready(*queue.popleft())
        while queue:
            yield _when_ready(*queue.popleft())


def _submit(pool: ThreadPoolExecutor, tensor: torch.Tensor) -> list[Future[None]]:
    with contextlib.suppress(RuntimeError):  # In an `atexit` handler no pool takes work. The copy takes the faults.
        return [pool.submit(_populate, tensor, *piece) for piece in _pieces(tensor)]
    return []


def _when_ready(tensor: torch.Tensor, pieces: list[Future[None]]) -> torch.Tensor:
    for piece in pieces:
        piece.result()
    return tensor


def _pieces(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """The address and size of each part of the whole pages in a tensor; none for a small one."""
    start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    if end - start < _HUGE_PAGE // 2:
        return []
    cuts = [start, *range(start - start % _PIECE + _PIECE, end, _PIECE), end]
    return [(first, last - first) for first, last in pairwise(cuts)]


def _populate(owner: torch.Tensor, address: int, size: int) -> None:
    """Neither call changes any contents. `owner` keeps the memory allocated meanwhile."""
    advise = ctypes.CDLL(None).madvise
    for advice in (mmap.MADV_HUGEPAGE, _MADV_POPULATE_WRITE):
        advise(ctypes.c_void_p(address), ctypes.c_size_t(size), advice)
