"""Telling growth from noise, in memory that grows only with the logarithm of the number of steps.

What a step leaves behind varies with its batch, so growth is judged by floors: the lowest value in a window of steps.
Windows of 4, 8, 16... steps are followed at once, so that slow or occasional growth shows in the longer ones.
"""

from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from ..evidence.sampling import Sample

SHORTEST = 4
_KEPT = 3


class Window(NamedTuple):
    steps: int
    low: Sample
    high: Sample

    def joined(self, other: "Window") -> "Window":
        low, high = map(min, self.low, other.low), map(max, self.high, other.high)
        return Window(self.steps + other.steps, Sample(*low), Sample(*high))


class Rise(NamedTuple):
    """A counter whose floor rose twice running, which a single jump does not do."""

    counter: str
    steps: int  # In each window.
    floor: int
    amount: int


class Trend:
    def __init__(self) -> None:
        self._halves: dict[int, Window] = {}
        self._windows: dict[int, deque[Window]] = {}

    def add(self, sample: Sample) -> list[Rise]:
        """Add a step's sample, and return the rises that end with it, in the shortest windows first."""
        rises: list[Rise] = []
        window = Window(1, sample, sample)
        while (earlier := self._halves.pop(window.steps, None)) is not None:
            window = earlier.joined(window)
            if window.steps >= SHORTEST:
                self._windows.setdefault(window.steps, deque(maxlen=_KEPT)).append(window)
                rises += self._rises(window.steps)
        self._halves[window.steps] = window
        return rises

    def _rises(self, steps: int) -> Iterator[Rise]:
        if len(windows := self._windows[steps]) == _KEPT:
            for counter, *floors in zip(Sample._fields, *(window.low for window in windows), strict=True):
                if (least := min(later - earlier for earlier, later in pairwise(floors))) > 0:
                    yield Rise(counter, steps, floors[-1], 2 * least)

    def has_stopped(self, counter: str, per_step: float, steps: int) -> bool:
        """Return whether this rate, first seen in windows of this length, no longer fits the latest values."""
        return any(
            max(getattr(window.high, counter) for window in windows) - getattr(windows[0].low, counter)
            < per_step * length / 2
            for length, windows in self._windows.items()
            if length > steps and len(windows) == _KEPT
        )
