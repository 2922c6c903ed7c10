"""Giving freed memory back to the driver and the operating system."""

import ctypes

import torch

from .._compat import accelerator, cuda_allocator, pytorch
from . import host_buffer

own_pools: set[tuple[int, ...]] = set()  # Those through which the allocator got extents back from a sleep.


def is_own(segment: cuda_allocator.RawSegment) -> bool:
    return tuple(segment["segment_pool_id"]) in own_pools


def is_private(segment: cuda_allocator.RawSegment) -> bool:
    """Return whether a segment of the allocator's snapshot belongs to a CUDA graph or a user's `MemPool`."""
    return tuple(segment["segment_pool_id"]) != (0, 0) and not is_own(segment)


def empty_device_cache() -> None:
    """Return cached segments to the driver, and cuBLAS's workspaces, which it makes again when it needs them."""
    accelerator.empty_cache()
    # A captured graph has a workspace's address built in, and would write to whatever is put there next.
    if torch.cuda.is_initialized() and not has_private_pools():
        torch.cuda.synchronize()
        pytorch.free_cublas_workspaces()
        accelerator.empty_cache()


def has_private_pools() -> bool:
    """Return whether a CUDA graph or a `MemPool` has memory of its own."""
    if torch.cuda.get_allocator_backend() != "native":  # No way to tell.
        return True
    return any(map(is_private, cuda_allocator.snapshot()))


def keeps_pinned_memory() -> bool:
    """Return whether freed pinned memory stays in PyTorch's cache for good."""
    return torch.cuda.is_initialized() and cuda_allocator.pinned_cache_emptier() is None


def empty_pinned_cache(timeout: float) -> None:
    host_buffer.finish_freeing(timeout)
    if torch.cuda.is_initialized() and (empty := cuda_allocator.pinned_cache_emptier()):
        empty()


def trim_heap() -> None:
    """Return the free pages in malloc's arenas."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it.
    if trim is not None:
        trim(0)
