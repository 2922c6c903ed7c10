"""Caches that climb in occasional steps: the GPU allocator's, and that of pinned blocks."""

from collections import Counter

from ...reports import Phase
from ..evidence import storages
from ..evidence.sampling import Device
from .causes import Cause, Kind
from .comparison import MIB

SMALLEST = 64 * MIB
_RISES = 2  # One is a jump, such as the first evaluation.
_WASTED_SHARE = 0.2


class _HighWaterMark:
    def __init__(self) -> None:
        self.rises = self.since = self._last_rise = 0
        self.by_phase: Counter[Phase] = Counter()
        self._top: int | None = None

    def see(self, nbytes: int, phase: Phase, step: int) -> None:
        if self._top is None:
            self._top, self.since = nbytes, step
        elif nbytes > self._top:
            self.rises += step > self._last_rise
            self.by_phase[phase] += nbytes - self._top
            self._top, self._last_rise = nbytes, step

    def cause(self, kind: Kind, nbytes: int, step: int) -> Cause:
        per_step = self.by_phase.total() / max(step - self.since, 1)
        phase = max(self.by_phase, key=self.by_phase.__getitem__, default=None)
        return Cause(kind, per_step, kind is Kind.FRAGMENTATION, phase, nbytes=nbytes)


class CacheGrowth:
    def __init__(self) -> None:
        self._reserved, self._pinned = _HighWaterMark(), _HighWaterMark()
        self._pinned_bar = SMALLEST
        self._idle_pinned = 0

    def see(self, device: Device, phase: Phase, step: int) -> None:
        self._reserved.see(device.reserved, phase, step)
        self._pinned.see(device.pinned, phase, step)

    def causes(self, device: Device, step: int) -> list[Cause]:
        """At the end of a step."""
        causes = []
        wasted = device.reserved - device.peak_allocated
        is_large = wasted >= max(SMALLEST, _WASTED_SHARE * device.peak_allocated)
        if self._reserved.rises >= _RISES and is_large:
            causes.append(self.fragmentation(wasted, step))
        grown = self._pinned.by_phase.total()
        if self._pinned.rises >= _RISES and grown >= self._pinned_bar:
            self._pinned_bar = grown * 3 // 2
            # PyTorch rounds each block up to a power of two.
            used = sum(1 << (e.nbytes - 1).bit_length() for e in storages.take().values() if e.place == "pinned")
            idle = min(device.pinned - used, grown)
            self._idle_pinned = idle if idle >= grown / 4 else 0
        if self._idle_pinned:
            causes.append(self._pinned.cause(Kind.PINNED_CACHE, self._idle_pinned, step))
        return causes

    def fragmentation(self, wasted: int, step: int) -> Cause:
        return self._reserved.cause(Kind.FRAGMENTATION, wasted, step)
