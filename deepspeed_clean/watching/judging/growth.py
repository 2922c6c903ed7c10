"""Steady growth: following the trend, and deciding when it is worth an investigation."""

from ..evidence.batches import Batches
from ..evidence.sampling import Sample, Sampler
from .causes import Cause
from .comparison import KIB, MIB
from .investigation import Change, Investigation, Waiting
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


class Growth:
    def __init__(self, sampler: Sampler, batches: Batches) -> None:
        self.trend = Trend()
        self._sampler, self._batches = sampler, batches
        self._bars = dict(_FIRST_BARS)
        self._investigated: dict[str, Rise] = {}
        self._current: Investigation | None = None
        self._running: Waiting[list[Cause]] | None = None
        self._since = self._steps = 0
        self._is_undecided = False

    def see_step(self, step: int, sample: Sample) -> list[Cause]:
        self._steps += 1
        rises = list(filter(self._clears_bar, _telling(self.trend.add(sample))))
        causes = self.see_change(None)
        # An investigation of slow growth takes long, and gives way to one of faster growth.
        if rises and not causes and (self._current is None or rises[0].steps * 4 < self._current.comparison.interval):
            for rise in {rise.counter: rise for rise in reversed(rises)}.values():
                self._bars[rise.counter] = _BAR_GROWTH * max(self._bars[rise.counter], rise.amount)
                self._investigated[rise.counter] = rise
            self._since = step - 3 * rises[0].steps
            self._current = Investigation(rises[0].steps, self._sampler, self._batches)
            self._running = self._current.run()
            next(self._running)
        return causes

    def conclude(self) -> list[Cause]:
        """What the investigation under way has established, now that no more steps will come."""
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
        """Between two readings the heap only looks level."""
        return self.trend.has_stopped(counter, per_step, max(steps, self._sampler.heap_gap * (counter == "heap")))

    def doubt(self) -> str | None:
        """Why growth may have been missed."""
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

    def see_change(self, event: Change | None) -> list[Cause]:
        """None is the end of a step."""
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
