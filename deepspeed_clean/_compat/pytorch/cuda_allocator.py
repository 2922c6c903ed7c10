"""The private counters and settings of PyTorch's CUDA allocators."""

from typing import Any

import torch
from torch.multiprocessing import reductions


def device_bytes(device: int) -> tuple[int, int, int]:
    """Allocated, its peak, and reserved. The public functions flatten a hundred statistics for each."""
    stats = torch._C._cuda_memoryStats(device)
    allocated = stats["allocated_bytes"]["all"]
    return allocated["current"], allocated["peak"], stats["reserved_bytes"]["all"]["current"]


def pinned_bytes() -> int:
    """In use and cached."""
    return int(torch._C._cuda_hostMemoryStats().get("allocated_bytes", {}).get("current", 0))


def _settings() -> dict[str, Any]:
    return dict(torch.cuda.memory._snapshot()["allocator_settings"])


def settings_text() -> str:
    """As it was last given, in the environment or at run time."""
    return str(_settings().get("PYTORCH_CUDA_ALLOC_CONF", ""))


def is_expandable() -> bool:
    return bool(_settings()["expandable_segments"])


def apply_settings(text: str) -> None:
    """Most settings that the text leaves out return to their defaults. `expandable_segments` keeps its value."""
    torch._C._accelerator_setAllocatorSettings(text)


def has_shared_memory() -> bool:
    """Whether GPU memory has been sent to another process, or received from one."""
    # Host memory is listed under a pair of numbers or a path in /dev/shm; GPU memory under its handle.
    handles = (key[0] if type(key) is tuple else key for key in list(reductions.shared_cache))
    return any(type(handle) is bytes and not handle.startswith(b"/torch_") for handle in handles)
