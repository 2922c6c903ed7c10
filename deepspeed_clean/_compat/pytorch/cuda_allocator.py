"""The private counters and settings of PyTorch's CUDA allocators."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.multiprocessing import reductions

RawSegment = Mapping[str, Any]  # As PyTorch's snapshot describes it.

# Since PyTorch 2.8 a MemPool serves only one thread, and frees its segments through its own allocator.
HAS_CUSTOM_POOLS = hasattr(torch._C, "_cuda_beginAllocateCurrentThreadToPool")


def device_bytes(device: int) -> tuple[int, int, int]:
    """Return the bytes allocated, their peak, and the bytes reserved.

    The public functions flatten a hundred statistics for each.
    """
    stats = torch._C._cuda_memoryStats(device)
    allocated = stats["allocated_bytes"]["all"]
    return allocated["current"], allocated["peak"], stats["reserved_bytes"]["all"]["current"]


def pinned_bytes() -> int:
    """Return the pinned bytes that are in use or cached.

    Up to PyTorch 2.9 those are called reserved. Before 2.7 nothing counts them, and this is 0.
    """
    stats: dict[str, Any] = getattr(torch._C, "_cuda_hostMemoryStats", dict)()
    return int(stats.get("reserved_bytes", stats.get("allocated_bytes", {})).get("current", 0))


def pinned_cache_emptier() -> Callable[[], None] | None:
    """Return the function that empties the cache of pinned memory. PyTorch 2.4 has none."""
    public = getattr(getattr(torch, "accelerator", None), "empty_host_cache", None)
    return public or getattr(torch._C, "_host_emptyCache", None)


def memory_fraction(device: torch.device) -> float:
    """Return the share of the GPU that this process may use. Before PyTorch 2.6 it can be set, but not read."""
    return float(getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1)(device))


def snapshot() -> list[RawSegment]:
    """Return the segments. From PyTorch 2.11 on, the time to convert a recorded history can be saved."""
    can_skip = "include_traces" in inspect.signature(torch.cuda.memory_snapshot).parameters
    return list(torch.cuda.memory_snapshot(include_traces=False) if can_skip else torch.cuda.memory_snapshot())


def _settings() -> dict[str, object]:
    return dict(torch.cuda.memory._snapshot()["allocator_settings"])


def settings_text() -> str:
    """Return the allocator's settings as they were last given, in the environment or at run time."""
    return str(_settings().get("PYTORCH_CUDA_ALLOC_CONF", ""))


def is_expandable() -> bool:
    return bool(_settings()["expandable_segments"])


def apply_settings(text: str) -> None:
    """Apply settings to the allocator.

    Most settings that the text leaves out return to their defaults. `expandable_segments` keeps its value.
    """
    # The second is deprecated since PyTorch 2.10 added the first.
    getattr(torch._C, "_accelerator_setAllocatorSettings", torch.cuda.memory._set_allocator_settings)(text)


@contextlib.contextmanager
def default_settings() -> Iterator[None]:
    """Make the allocator round and split blocks as it does by default, during this block."""
    now = _settings()
    if not (text := str(now.get("PYTORCH_CUDA_ALLOC_CONF", ""))) and not now["expandable_segments"]:
        yield
        return
    apply_settings("expandable_segments:False")
    try:
        yield
    finally:
        apply_settings(f"expandable_segments:{bool(now['expandable_segments'])}")
        apply_settings(text)


def custom_allocator(allocate: int, release: int) -> Any:
    """Return an allocator for a MemPool, from the addresses of two C functions."""
    return torch._C._cuda_customAllocator(allocate, release)


def on_stream(handle: int | None, device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Make this block allocate on a stream that the allocator's snapshot names."""
    return contextlib.nullcontext() if handle is None else torch.cuda.stream(_stream(handle, device))


@functools.cache
def _stream(handle: int, device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)


def has_shared_memory() -> bool:
    """Return whether GPU memory has been sent to another process, or received from one."""
    # Host memory is listed under a pair of numbers or a path in /dev/shm; GPU memory under its handle.
    handles = (key[0] if type(key) is tuple else key for key in list(reductions.shared_cache))
    return any(type(handle) is bytes and not handle.startswith(b"/torch_") for handle in handles)
