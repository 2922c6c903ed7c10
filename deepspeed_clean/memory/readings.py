"""How much memory this process uses now."""

import ctypes
import functools
import gc
from typing import Any

import psutil
import torch

from .._compat import cuda_allocator
from ..reports import Readings
from .inventory import total_bytes


def take() -> Readings:
    """Read the counters, without starting a device."""
    rss = psutil.Process().memory_info().rss
    if not torch.cuda.is_initialized():
        return Readings(allocated=0, reserved=0, pinned=0, rss=rss)
    allocated, _, reserved = cuda_allocator.device_bytes(torch.cuda.current_device())
    return Readings(allocated=allocated, reserved=reserved, pinned=cuda_allocator.pinned_bytes(), rss=rss)


class _MallocInfo(ctypes.Structure):
    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _NAMES.split())


def live_bytes() -> int:
    """Bytes in use on the device, pinned, and on the heap, as the allocators themselves count them."""
    now = take()
    return now.allocated + now.pinned + _heap_bytes()


@functools.cache
def _mallinfo() -> Any:
    count = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if count is not None:
        count.restype = _MallocInfo
    return count


def malloc_bytes() -> int | None:
    """What glibc's malloc has handed out. None before glibc 2.33, or if another malloc is preloaded."""
    info = None if (count := _mallinfo()) is None else count()
    return int(info.uordblks + info.hblkhd) if info is not None and info.uordblks else None


def _heap_bytes() -> int:
    if (counted := malloc_bytes()) is not None:
        return counted
    tensors = (found for found in gc.get_objects() if issubclass(type(found), torch.Tensor))
    return total_bytes(tensor for tensor in tensors if tensor.is_cpu and not tensor.is_pinned())
