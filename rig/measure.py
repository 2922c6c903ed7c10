"""Memory and resources, as glibc, the CUDA allocators and the kernel count them."""

import contextlib
import ctypes
import gc
import os
import re
import threading
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

MIB = 2**20

_libc = ctypes.CDLL(None)


class _Mallinfo2(ctypes.Structure):
    _fields_ = (("fields", ctypes.c_size_t * 10),)


_libc.mallinfo2.restype = _Mallinfo2


def heap():
    _wait_for_gloo()
    return _heap_now()


def _heap_now():
    fields = _libc.mallinfo2().fields
    return fields[4] + fields[7]  # hblkhd and uordblks


def _wait_for_gloo():
    """Gloo's worker wakes the caller of a collective first, and drops the tensors when it next has a core."""
    while any("(pt_gloo_runloop) R" in status for status in _statuses_of_threads()):
        time.sleep(0.001)


def _statuses_of_threads():
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):  # It has ended.
            yield Path(f"/proc/self/task/{thread}/stat").read_text()


def pinned():
    if not torch.cuda.is_initialized():
        return 0
    return torch.cuda.host_memory_stats().get("allocated_bytes.current", 0) + registered()


def registered():
    """The kernel's count of the mappings that ask for huge pages and that a fork leaves out."""
    pattern = r"^Size: +(\d+) kB\n(?:[A-Z]\w+:.*\n)*?VmFlags:(.*)"
    mappings = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.MULTILINE)
    return sum(1024 * int(size) for size, flags in mappings if {"hg", "dc"} <= set(flags.split()))


def live():
    """Bytes in use on the heap, on the device and pinned. It does not collect: teardown must not depend on that."""
    _wait_for_gloo()
    return level()


def level():
    """The same at this instant, with what running collectives hold. It is for sampling a peak."""
    return _heap_now() + pinned() + torch.cuda.memory_allocated()


def uncached():
    """The same without the workspaces and the pinned cache that PyTorch keeps."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        torch._C._host_emptyCache()
    return live()


def settled():
    """The same after a collection."""
    gc.collect()
    return uncached()


def rss():
    return psutil.Process().memory_info().rss


def trimmed_rss():
    _wait_for_gloo()
    _libc.malloc_trim(0)
    return rss()


def size_of(tensors):
    return sum(tensor.nbytes for tensor in tensors)


def _wait_for_exits():
    """`join()` returns before the kernel has ended a thread. One that was left behind sleeps, or outlasts this."""
    own, deadline = f"{threading.get_native_id()} (", time.monotonic() + 2
    while time.monotonic() < deadline and any(
        status.rpartition(") ")[2][:1] != "S" for status in _statuses_of_threads() if not status.startswith(own)
    ):
        time.sleep(0.001)


def resources():
    _wait_for_exits()
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "groups": len(dist.distributed_c10d._world.pg_map),
    }


def tensors():
    return [found for found in gc.get_objects() if issubclass(type(found), torch.Tensor)]


def pinned_rounding():
    """PyTorch rounds each pinned allocation up to a power of two. This is the excess, over the storages in sight."""
    held = [tensor.untyped_storage() for tensor in tensors() if tensor.is_pinned()] if pinned() else []
    sizes = {storage.data_ptr(): storage.nbytes() for storage in held if storage.resizable()}
    return sum((1 << (size - 1).bit_length()) - size for size in sizes.values() if size)
