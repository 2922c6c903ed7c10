"""Host memory that is ready to be copied into.

A copy from a GPU into new memory spends nine tenths of its time on page faults. They are taken here instead, ahead of
the copy, by several threads and on huge pages where the kernel has them.
"""

import contextlib
import ctypes
import mmap
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise

import torch

from ..ranks import hosts

_HUGE_PAGE = 2 * 2**20
_PIECE = 4 * _HUGE_PAGE
_AHEAD = 256 * 2**20
_MOST_THREADS = 8
_MADV_POPULATE_WRITE = 23  # Since Linux 5.14. An older kernel refuses it, and the copy takes the faults itself.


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
