"""Growth: steady growth, which may be worth an investigation, and caches that climb in occasional steps."""

from collections import Counter

from ...reports import Phase
from ..evidence import storages
from ..evidence.batches import Batches
from ..evidence.sampling import Device, Sample, Sampler
from .causes import Cause, Kind
from .comparison import KIB, MIB
from .investigation import Investigation, PhaseChange, Waiting
from .trend import SHORTEST, Rise, Trend

# The rise that starts an investigation. After each, a counter must rise twice as much for the next, so noise and
# caches that fill are investigated only a few times in any run.
_FIRST_BARS = {
    "allocated": 16 * KIB,
    "pinned": MIB,
    "heap": 32 * KIB,
    "anonymous": 8 * MIB,
    "files": 4 * MIB,
    "graphs": 2,
}
# While the number of tensors stays level, less than this is the libraries' own bookkeeping.
_WITHOUT_TENSORS = 2 * MIB
_BAR_GROWTH = 2
_FEWEST_STEPS = 3 * SHORTEST  # For a rise.

SMALLEST = 64 * MIB
_RISES = 2  # One is a jump, such as the first evaluation.
_WASTED_SHARE = 0.2


class Growth:
    def __init__(self, sampler: Sampler, batches: Batches) -> None:
        self.trend = Trend()
        self._sampler, self._batches = sampler, batches
        self._bars = dict(_FIRST_BARS)
        self._investigated: dict[str, Rise] = {}
        self._current: Investigation | None = None
        self._running: Waiting[list[Cause]] | None = None
        self._since = self._steps = 0
        self._first: Sample | None = None
        self._is_undecided = False

    def see_step(self, step: int, sample: Sample) -> list[Cause]:
        self._steps, self._first = self._steps + 1, self._first or sample
        rises = list(filter(self._clears_bar, _telling(self.trend.add(sample))))
        causes = self.see_change(None)
        # An investigation of slow growth takes long, and gives way to one of faster growth.
        if rises and not causes and (self._current is None or rises[0].steps * 4 < self._current.comparison.interval):
            for rise in {rise.counter: rise for rise in reversed(rises)}.values():
                self._bars[rise.counter] = _BAR_GROWTH * max(self._bars[rise.counter], rise.amount)
                self._investigated[rise.counter] = rise
            self._since = step - 3 * rises[0].steps
            self._current = Investigation(rises[0].steps, self._sampler, self._batches, self._first)
            self._running = self._current.run()
            next(self._running)
        return causes

    def conclude(self) -> list[Cause]:
        """Return what the investigation under way has established, now that no more steps will come."""
        causes = []
        if self._current is not None and self._current.comparison.is_complete:
            self._current.is_hurried = True
            causes = self.see_change(None)
        self.abandon()
        return causes

    def abandon(self) -> None:
        self._is_undecided |= self._current is not None
        self._current = self._running = None

    def has_stopped(self, counter: str, per_step: float, steps: int) -> bool:
        """Return whether this growth has stopped. Between two readings the heap only looks level."""
        return self.trend.has_stopped(
            counter, per_step, max(steps, self._sampler.heap_gap if counter == "heap" else 0)
        )

    def doubt(self) -> str | None:
        """Return why growth may have been missed."""
        if self._steps < _FEWEST_STEPS:
            return "Too few steps to judge: growth takes about 30 to show."
        if self._is_undecided or self._current is not None:
            return "Too few steps to judge: memory rose lately, and more are needed to tell a leak from a cache."
        if (gap := self._sampler.heap_gap) > _FEWEST_STEPS:
            return (
                f"The heap is slow to count, and was read {gap} steps apart. Recent growth on the host may not show."
            )
        return None

    def _clears_bar(self, rise: Rise) -> bool:
        if rise.amount >= self._bars[rise.counter]:
            return True
        # Growth that comes seldom escapes a short investigation. It adds up, and then gets a longer one.
        last = self._investigated.get(rise.counter, rise)
        is_longer = rise.steps > last.steps and rise.amount >= _FIRST_BARS[rise.counter]
        return is_longer and rise.floor - last.floor >= self._bars[rise.counter]

    def see_change(self, event: PhaseChange | None) -> list[Cause]:
        """Tell the investigation of a change of phase, or with None of the end of a step."""
        if self._running is None:
            return []
        try:
            self._running.send(event)
        except StopIteration as end:
            self._current = self._running = None
            causes: list[Cause] = end.value
            for cause in causes:
                cause.since = self._since
            return causes
        return []


def _telling(rises: list[Rise]) -> list[Rise]:
    with_tensors = {rise.steps for rise in rises if rise.counter == "tensors"}
    return [
        rise
        for rise in rises
        if rise.counter in _FIRST_BARS
        and (rise.counter == "graphs" or rise.steps in with_tensors or rise.amount >= _WITHOUT_TENSORS)
    ]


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
        """Return the causes that show at the end of a step."""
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
