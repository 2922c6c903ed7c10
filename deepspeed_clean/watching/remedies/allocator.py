"""The cure for fragmentation: expandable segments, or where those are unsafe, releasing the cache under pressure."""

import sys
from collections.abc import Callable

import torch

from ..._compat import cuda_allocator
from ...memory import caches
from ..evidence.sampling import Device

_SETTING = "expandable_segments"
# They map memory by themselves or share it between processes, and refuse or break with expandable segments.
_POOL_LIBRARIES = ("vllm", "sglang", "torch_memory_saver")
_PRESSURE = 1.15  # Reserved, over the peak of allocated.
_STEPS_BETWEEN_RELEASES = 8
_LITTLE_FREE = 0.1


class AllocatorRemedy:
    def __init__(self, gpu: torch.device, record: Callable[[str], None]) -> None:
        self._gpu, self._record = gpu, record
        self._users_settings: str | None = None  # Set while expandable segments are on because of this cure.
        self._steps = _STEPS_BETWEEN_RELEASES
        self._obstacle = _obstacle()
        self._is_expandable = self._obstacle is None
        if self._is_expandable and not cuda_allocator.is_expandable():
            self._users_settings = cuda_allocator.settings_text()
            cuda_allocator.apply_settings(_with(self._users_settings, True))
            record("switched on expandable segments")
        self._release("to start afresh")

    def before_largest_batch(self) -> None:
        """Release the cache before a batch that sets the peak. What the cache holds was cut for smaller ones."""
        if not self._is_expandable:
            self._release("before the largest batch so far")

    def after_step(self, device: Device) -> None:
        if self._users_settings is not None and (obstacle := _new_obstacle()):
            self.undo()
            self._obstacle, self._is_expandable = obstacle, False
        self._steps += 1
        if not self._is_expandable and device.reserved > _PRESSURE * device.peak_allocated:
            free, total = torch.cuda.mem_get_info(self._gpu)
            if self._steps >= _STEPS_BETWEEN_RELEASES or free < _LITTLE_FREE * total:
                self._release("under pressure")

    def undo(self) -> None:
        if self._users_settings is None:
            return
        original, self._users_settings = self._users_settings, None
        now = cuda_allocator.settings_text()
        if now == _with(original, True):
            now = original
        if _SETTING not in now:  # Otherwise the user has decided since.
            cuda_allocator.apply_settings(_with(now, False))
            cuda_allocator.apply_settings(now)
            torch.cuda.empty_cache()  # The allocator no longer uses the free parts of those segments.
            self._record("switched expandable segments off again")

    def _release(self, occasion: str) -> None:
        torch.cuda.empty_cache()
        self._steps = 0
        reason = "" if self._obstacle is None else f" (no expandable segments, because {self._obstacle})"
        self._record(f"released the GPU cache {occasion}{reason}")


def _with(settings: str, expandable: bool) -> str:
    return ",".join(filter(None, [settings, f"{_SETTING}:{expandable}"]))


def _obstacle() -> str | None:
    """Return why expandable segments must not be switched on."""
    if torch.cuda.get_allocator_backend() != "native":
        return "the allocator is not PyTorch's own"
    if cuda_allocator.is_expandable():
        return None
    if _SETTING in cuda_allocator.settings_text():
        return "the allocator's settings turn them off"
    return "a CUDA graph or MemPool has a pool" if caches.has_private_pools() else _new_obstacle()


def _new_obstacle() -> str | None:
    """Return an obstacle of those that are cheap enough to look for at every step."""
    if cuda_allocator.has_shared_memory():
        return "GPU memory is shared with another process"
    return next((f"{name} has a pool of its own" for name in _POOL_LIBRARIES if name in sys.modules), None)
