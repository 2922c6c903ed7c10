"""How much memory this process uses now."""

import contextlib
import ctypes
import functools
import gc
import os
import re
from collections.abc import Iterator
from typing import Any

import psutil
import torch

from .._compat import cuda_allocator, pytorch
from ..reports import Readings
from . import extents, host_buffer


def take() -> Readings:
    """Read the counters, without starting a device."""
    rss = psutil.Process().memory_info().rss
    if not torch.cuda.is_initialized():
        return Readings(allocated=0, reserved=0, pinned=0, rss=rss)
    allocated, _, reserved = cuda_allocator.device_bytes(torch.cuda.current_device())
    pinned = cuda_allocator.pinned_bytes() + host_buffer.pinned_bytes() + extents.pinned_bytes()
    return Readings(allocated=allocated, reserved=reserved, pinned=pinned, rss=rss)


def in_driver() -> int | None:
    """Return the GPU memory that NVML counts for this process. In a container it may know another process id."""
    if torch.cuda.is_initialized():
        with contextlib.suppress(Exception):  # NVML's errors, where the platform does not support the question.
            if found := re.search(rf"process +{os.getpid()} uses +([\d.]+) MB", torch.cuda.list_gpu_processes()):
                return int(float(found[1]) * 2**20)
    return None


class _MallocInfo(ctypes.Structure):
    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _NAMES.split())


def live_bytes() -> int:
    """Return the bytes in use on the device, pinned, and on the heap, as the allocators themselves count them."""
    now = take()
    return now.allocated + now.pinned + _heap_bytes()


@functools.cache
def _mallinfo() -> Any:
    count = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if count is not None:
        count.restype = _MallocInfo
    return count


def malloc_bytes() -> int | None:
    """Return what glibc's malloc has handed out, or None before glibc 2.33 or if another malloc is preloaded."""
    info = None if (count := _mallinfo()) is None else count()
    return int(info.uordblks + info.hblkhd) if info is not None and info.uordblks else None


def _heap_bytes() -> int:
    if (counted := malloc_bytes()) is not None:
        return counted
    tensors = (found for found in gc.get_objects() if issubclass(type(found), torch.Tensor))
    on_host = (each for each in tensors if pytorch.is_ordinary(each) and each.is_cpu and not each.is_pinned())
    return sum({pytorch.storage_id(each): each.untyped_storage().nbytes() for each in on_host}.values())


def read_counters(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 512)
    finally:
        os.close(descriptor)


_uncounted = 0


def disk_bytes() -> int:
    """Return what this process has put into the page cache, by reading from disk or by writing."""
    try:
        read, written, cancelled = map(int, read_counters("/proc/self/io").split()[9:14:2])
    except (OSError, ValueError):  # Some kernels and sandboxes do not count.
        return 0
    return read + written - cancelled - _uncounted


@contextlib.contextmanager
def io_not_counted() -> Iterator[None]:
    """Leave this block's reads and writes out of `disk_bytes`, because its files leave the page cache again."""
    global _uncounted
    before = disk_bytes()
    try:
        yield
    finally:
        _uncounted += disk_bytes() - before
