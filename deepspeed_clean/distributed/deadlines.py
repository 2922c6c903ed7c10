"""Timeouts, waiting with one for calls that take none, and the log that says where a rank is waiting."""

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from datetime import timedelta
from numbers import Real
from typing import Generic, TypeVar

from ..errors import OptionError, RankError
from . import hosts

DEFAULT_TIMEOUT = 600.0
SHORT_WAIT = 3.0  # For ranks that a call can do without.
GRACE = 1.0  # For an answer that should come at once.
THREAD_NAME = "deepspeed_clean"

_LONGEST_TIMEOUT = 1e8  # Three years. Locks and C++ clocks overflow not far above.
_SIGNAL_CHECK = 0.05

T = TypeVar("T")


_log = logging.getLogger("deepspeed_clean")


def log(message: str, *args: object) -> None:
    """Call it before each step and each wait, so that the last line of a stuck rank says where it is."""
    if _log.isEnabledFor(logging.DEBUG):
        _log.debug(f"rank %d: {message}", hosts.rank(), *args)


def seconds_in(timeout: float | timedelta) -> float:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < seconds < math.inf:
        raise OptionError(f"timeout must be a positive, finite number of seconds or a timedelta, not {timeout!r}.")
    return min(float(seconds), _LONGEST_TIMEOUT)


def poll(condition: Callable[[], object], seconds: float, shortest: float = 0.0001, longest: float = 0.02) -> bool:
    """Wait for the condition, and return whether it came true.

    Within the limits, a pause is a tenth of the wait so far.
    """
    started = time.monotonic()
    while not condition():
        waited = time.monotonic() - started
        if waited >= seconds:
            return False
        time.sleep(min(max(waited / 10, shortest), longest))
    return True


class Task(Generic[T]):
    """A blocking call on a thread of its own, so that the caller can give up on it, and Ctrl-C is heard."""

    def __init__(self, action: Callable[[], T], *, start: bool = True) -> None:
        self._done, self._claimed = threading.Event(), threading.Lock()
        self.error: BaseException | None = None
        self._action: Callable[[], T] | None = action
        self._thread: threading.Thread | None = None
        if start:
            self.start()

    def start(self) -> None:
        """Start the call. It can be repeated after an interrupt, since only one thread gets to run it."""
        if self._claimed.locked():
            return
        try:
            self._thread = threading.Thread(target=self._run, name=THREAD_NAME, daemon=True)
            self._thread.start()
        except RuntimeError:  # Python 3.12 starts no threads in an `atexit` handler.
            self._run()

    def cancel(self) -> None:
        """Make sure that the call never begins, unless it has. An interrupt can leave that open."""
        self._action = None
        self._run()

    def _run(self) -> None:
        if not self._claimed.acquire(blocking=False):
            return
        try:
            action, self._action = self._action, None
            if action is None:
                raise CancelledError
            self._value = action()
        except BaseException as error:  # noqa: BLE001 - `result` raises it
            self.error = error
        self._done.set()

    def wait(self, seconds: float) -> bool:
        """Return whether the call has ended."""
        deadline = time.monotonic() + seconds
        # Only the main thread handles signals, and one that reaches another thread does not wake it.
        longest = _SIGNAL_CHECK if threading.current_thread() is threading.main_thread() else math.inf
        while not self._done.wait(min(deadline - time.monotonic(), longest)):
            if time.monotonic() >= deadline:
                return False
        if self._thread is not None and self._thread.is_alive():
            self._thread.join()
        return True

    def result_within(self, seconds: float, complaint: str) -> T:
        if not self.wait(seconds):
            raise RankError(complaint)
        return self.result()

    def result(self) -> T:
        """Return the result or raise the error of a call that has ended."""
        if self.error is not None:
            raise self.error
        return self._value
