"""Ranks agreeing on something through the rendezvous store.

A collective that one rank misses blocks the others, and leaves the process group unusable even with a timeout.
The store has neither fault, so ranks agree here before each collective. The store's own calls block while its host is
frozen, so they run on a thread that the caller can give up on.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch.distributed as dist

from .._compat import distributed
from ..errors import DeepSpeedCleanError
from . import calls, hosts, protocol
from .deadlines import GRACE, Task, log, poll
from .protocol import LONGEST_REASON, AbsentError, Message, Participant, RankFailedError

Decide = Callable[[dict[int, Message]], Message]

# A thread that was given up on must finish its round before the same rank starts the next.
_locks: dict[tuple[str, int], threading.Lock] = {}


class StoreLostError(AbsentError):
    """The connection to the store has closed."""


class Round:
    """One round, under way. Its outcome can be asked for again after a timeout or an interrupt."""

    def __init__(self, task: Task[tuple[str, Message]], stop: threading.Event) -> None:
        self._task, self._stop = task, stop

    def result(self, seconds: float) -> tuple[str, Message]:
        try:
            answered = self._task.wait(seconds + 2.5 * GRACE)
        except BaseException:
            self.took_place(GRACE)
            raise
        if not answered:
            self._stop.set()
            raise AbsentError(
                f"The rendezvous store did not answer within the timeout of {seconds:g} s. Its host, usually rank 0, "
                "is frozen or cannot be reached."
            )
        if isinstance(error := self._task.error, dist.DistError):
            raise StoreLostError(f"Lost contact with the other ranks; has rank 0 exited? ({error})") from error
        return self._task.result()

    def took_place(self, seconds: float) -> bool | None:
        """Call the round off if it is still open. Return whether it took place, or None if the store does not say."""
        self._stop.set()
        self._task.cancel()
        return None if not self._task.wait(seconds) or self.is_store_lost else self._task.error is None

    @property
    def is_store_lost(self) -> bool:
        return isinstance(self._task.error, dist.DistError)


class RankAgreement:
    """The ranks that take part in one call, which may have several rounds. With one rank, nothing is sent."""

    def __init__(
        self,
        ranks: Iterable[int],
        timeout: float,
        occasion: str,
        advice: str = "",
        *,
        channel: str = "",
        client: tuple[distributed.Store, int] | None = None,
    ) -> None:
        """Rounds on different channels never mix. `client` is a store and a rank other than ours."""
        self._occasion, self._advice = occasion, advice
        self.rank = client[1] if client else hosts.rank()
        self.ranks = sorted({self.rank, *ranks})
        self.timeout = timeout
        self.call: str | None = None  # An id that the ranks share from their first round on.
        self.latest: Round | None = None
        self._step, self._calls = 0, calls.current()
        if not self.is_alone:
            self._prefix = prefix = f"{channel}{len(self.ranks)}-{hash(tuple(self.ranks))}"
            self._store = distributed.shared_store(prefix, client[0] if client else None)
            self._lock = _locks.setdefault((prefix, self.rank), threading.Lock())

    @property
    def is_alone(self) -> bool:
        return len(self.ranks) == 1

    def agree(
        self,
        topic: str,
        message: Message = None,
        decide: Decide = lambda messages: None,
        *,
        seconds: float | None = None,
        while_waiting: Callable[[], None] = lambda: None,
    ) -> Message:
        """Needs every rank. One of them calls `decide` with each rank's message, and all get what it returns.

        Messages and verdicts are JSON. Raises RankError within the timeout, or within `seconds`.
        """
        self.latest = None
        if self.is_alone:
            return decide({self.rank: message})
        self._step += 1
        lookout = None
        if self._calls and seconds is None:  # A shorter wait ends by itself, and this rank may then go to the others.
            lookout = calls.Lookout(self._calls, self.rank, self.ranks, f"{self._prefix}/{self.call}")
        seconds = self.timeout if seconds is None else min(seconds, self.timeout)

        def decide_if_alike(posts: dict[int, Message]) -> Message:
            topics = sorted({topic for topic, _ in posts.values()})
            return topics, decide({rank: post[1] for rank, post in posts.items()}) if len(topics) == 1 else None

        def complain(absent: str) -> str:
            return (
                f"{absent} did not join {self._occasion} within the timeout of {seconds:g} s. "
                f"Every rank must make the same call{self._advice}."
            )

        participant = Participant(
            store=self._store,
            rank=self.rank,
            ranks=self.ranks,
            message=(topic, message),
            decide=decide_if_alike,
            deadline=time.monotonic() + seconds,
            complain=complain,
            call=self.call,
            step=self._step,
            while_waiting=while_waiting,
            reason_to_stop=lookout.reason_to_stop if lookout else lambda: None,
        )
        log("waiting up to %g s for %d ranks to agree: %s", seconds, len(self.ranks), topic)
        task = self._task(participant.run, start=False)
        self.latest = Round(task, participant.stop)  # First, so that no interrupt can leave a vote unaccounted for.
        task.start()
        round_id, (topics, verdict) = self.latest.result(seconds)
        if self.call is None:
            self.call = round_id
            calls.note_meeting(self._calls, round_id, self.ranks)
        log("agreed: %s", topic)
        if len(topics) > 1:
            raise RankFailedError(f"The ranks are making different calls: {topics}. Make the same one on each.")
        return verdict

    def commit(self, topic: str, message: Message, write: Callable[[], None], if_broken: str) -> bool:
        """Needs every rank. If all have the same message they write, and otherwise none does. Returns which.

        Once the round has taken place the others write. So this rank does too, wherever it is interrupted, and for
        that `write` must bear being repeated.
        """
        earlier, is_agreed = self.latest, False
        try:
            is_agreed = self.agree(topic, message, lambda messages: len(set(messages.values())) == 1)
            if is_agreed:
                write()
        except BaseException:
            if is_agreed or (self.latest is not earlier and self.verdict_despite_interrupt()):
                try:
                    write()
                except (OSError, RuntimeError) as error:
                    raise DeepSpeedCleanError(f"{if_broken} {error}") from error
            raise
        return bool(is_agreed)

    @contextmanager
    def attempt(self, action: str) -> Iterator[None]:
        """Make the other ranks raise at their next round if this block raises. This rank does not wait for them."""
        try:
            yield
        except BaseException as error:
            self.report(action, error)
            raise

    def report(self, action: str, error: BaseException) -> None:
        """Tell the other ranks of an error, unless it came from them."""
        if not isinstance(error, AbsentError | RankFailedError):
            self.leave(f"Rank {self.rank} failed to {action}: {type(error).__name__}: {error}")

    def leave(self, reason: str) -> None:
        """Make the other ranks raise at their next round. The first reason that any rank gives stands."""
        if not sys.is_finalizing() and self.has_met() and (call := self.call):
            self._task(lambda: protocol.report_failure(self._store, call, reason[:LONGEST_REASON])).wait(GRACE)

    def raise_failure(self, otherwise: str) -> NoReturn:
        """Raise what another rank is about to report from its `attempt`."""

        def reason() -> str | None:
            return protocol.failure_of(self.call or "", protocol.read_state(self._store))

        task = self._task(lambda: reason() if poll(reason, GRACE) else None)
        raise RankFailedError((task.wait(2 * GRACE) and not task.error and task.result()) or otherwise)

    def verdict_despite_interrupt(self) -> Message:
        """Return the verdict of the latest round, if that took place for the other ranks."""
        return self.latest.result(0)[1][1] if self.latest is not None and self.latest.took_place(GRACE) else None

    def has_met(self) -> bool:
        """Return whether a round with other ranks has taken place, also one that an interrupt has cut short here."""
        if self.call is None and self.latest is not None and self.latest.took_place(GRACE / 2):
            self.call = self.latest.result(0)[0]
        return self.call is not None

    def _task(self, action: Callable[[], object], *, start: bool = True) -> Task[Any]:
        def in_turn() -> object:
            with self._lock:
                return action()

        return Task(in_turn, start=start)
