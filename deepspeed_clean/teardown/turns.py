"""Threads that release different models take turns, in the same order on every rank."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from ..distributed.deadlines import log
from ..errors import RankError

T = TypeVar("T")

_PAUSE = 0.01

_lock = threading.RLock()
_waiting: dict[int, str] = {}  # By thread, the model that it has come to release.


class OutOfTurnError(RankError):
    """The ranks came with different models. `chosen` is one that a thread of every rank is waiting to release."""

    def __init__(self, message: str, chosen: str | None) -> None:
        super().__init__(message)
        self.chosen = chosen


def announce(model: str) -> list[str] | None:
    """Return the models that this process's threads have come with, or None if only the main thread has come."""
    _waiting[threading.get_ident()] = model
    return None if _waiting.keys() == {threading.main_thread().ident} else list(_waiting.values())


def choose(announced: list[list[str]]) -> str | None:
    return min(set.intersection(*map(set, announced)), default=None)


def take(attempt: Callable[[], T], timeout: float) -> T:
    """Run the attempt while no other thread runs one, and again for as long as it raises OutOfTurnError."""
    log("waiting for teardowns in other threads")
    deadline, thread = time.monotonic() + timeout, threading.get_ident()
    try:
        while True:
            try:
                if not _lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
                    raise RankError(f"Another thread's teardown did not end within the timeout of {timeout:g} s.")
                return _while_chosen(attempt, deadline)
            except OutOfTurnError as error:
                if time.monotonic() + 2 * _PAUSE >= deadline:
                    raise RankError(str(error)) from None
            finally:
                with contextlib.suppress(RuntimeError):  # It was not acquired.
                    _lock.release()
            time.sleep(_PAUSE)
    finally:
        _waiting.pop(thread, None)


def _while_chosen(attempt: Callable[[], T], deadline: float) -> T:
    while True:
        try:
            return attempt()
        except OutOfTurnError as error:
            if error.chosen != _waiting[threading.get_ident()] or time.monotonic() >= deadline:
                raise
