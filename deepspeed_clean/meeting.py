"""Ranks agreeing on something through the rendezvous store.

A collective that one rank misses blocks the others, and leaves the process group unusable even with a timeout.
The store has neither fault, so ranks meet here before each collective of a teardown.

Meetings are numbered. Each rank posts its message, and the first to see every message, or to run out of time,
writes the outcome with an atomic compare-and-set. So either all ranks go on or none does.
"""

import json
import math
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from numbers import Real
from typing import Any

import torch.distributed as dist

from ._compat import pytorch
from .errors import OptionError, RankError

DEFAULT_TIMEOUT = 600.0
_MET, _CALLED_OFF = "met", "called off"
_LONGEST_PAUSE = 0.02


def seconds_in(timeout: float | timedelta) -> float:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < seconds < math.inf:
        raise OptionError(f"timeout must be a positive, finite number of seconds or a timedelta, not {timeout!r}.")
    return float(seconds)


class RankFailedError(RankError):
    """Every rank arrived, and one of them reported a failure."""


class Meeting:
    """The ranks that take part in one call. With one rank, nothing is sent."""

    def __init__(
        self, ranks: Iterable[int], timeout: float, occasion: str, advice: str = "", *, channel: str = ""
    ) -> None:
        """Meetings on different channels do not see each other."""
        self._occasion, self._advice, self._channel = occasion, advice, channel
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.ranks = sorted({self.rank, *ranks})
        self.timeout = timeout

    def exchange(self, topic: str, message: Any = None) -> dict[int, Any]:
        """Needs every rank. Returns each rank's message, or raises RankError within the timeout."""
        if len(self.ranks) == 1:
            return {self.rank: message}
        try:
            posts = self._meet(json.dumps([topic, message]))
        except dist.DistError as error:
            raise RankError(f"Lost contact with the other ranks; has rank 0 exited? ({error})") from error
        topics, messages = zip(*map(json.loads, posts), strict=True)
        if set(topics) != {topic}:
            raise RankFailedError(
                f"The ranks are at different points of {self._occasion}: {topics}. Call it again on each."
            )
        return dict(zip(self.ranks, messages, strict=True))

    def together(self, topic: str, action: Callable[[], None]) -> None:
        """Needs every rank. Runs a local action, and raises on all ranks if it raised on any."""
        self.attempt(topic, action)
        self.confirm(topic)

    def attempt(self, topic: str, action: Callable[[], None]) -> None:
        """Run an action. If it fails, tell the ranks that wait in `confirm`, and raise."""
        try:
            action()
        except Exception as error:
            try:
                self.exchange(topic, f"{type(error).__name__}: {error}")
            except RankError:
                raise error from None
            raise

    def confirm(self, topic: str) -> None:
        """Needs every rank. Raises if the `attempt` of any rank failed."""
        for rank, failure in self.exchange(topic).items():
            if failure is not None:
                raise RankFailedError(f"Rank {rank} failed to {topic}: {failure}")

    def _meet(self, post: str) -> list[bytes]:
        store = pytorch.shared_store(f"deepspeed_clean/{self._channel}{len(self.ranks)}-{hash(tuple(self.ranks))}")
        deadline = time.monotonic() + self.timeout
        while True:
            number = store.add(f"attended/{self.rank}", 1)
            if store.check([f"{number}/outcome"]):  # Called off before this rank came.
                continue
            keys = [f"{number}/{rank}" for rank in self.ranks]
            try:
                store.set(f"{number}/{self.rank}", post)
                _wait(lambda: store.check(keys) or store.check([f"{number}/outcome"]), deadline)  # noqa: B023
                proposal = _MET if store.check(keys) else _CALLED_OFF
            except KeyboardInterrupt:
                store.compare_set(f"{number}/outcome", "", _CALLED_OFF)
                raise
            if store.compare_set(f"{number}/outcome", "", proposal).decode() == _MET:
                return list(store.multi_get(keys))
            if time.monotonic() >= deadline:
                absent = [rank for rank, key in zip(self.ranks, keys, strict=True) if not store.check([key])]
                raise RankError(
                    f"Rank(s) {absent} did not join {self._occasion} within the timeout of {self.timeout:g} s. "
                    f"Every rank must make the same call{self._advice}."
                )


def _wait(condition: Callable[[], bool], deadline: float) -> None:
    pause = 0.0001
    while not condition() and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(pause * 1.5, _LONGEST_PAUSE)
