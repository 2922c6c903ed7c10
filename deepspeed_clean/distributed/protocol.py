"""How one round of agreement runs in the rendezvous store. Every call here blocks for as long as the store does.

The lowest rank leads. It opens the round under a random id, so keys that a killed job left never count. Each other
rank posts its message and raises a counter. The leader alone reads the messages, and publishes one verdict, so the
traffic is linear in the ranks.

The outcome is written to one key, `state`, by compare-and-set: either the round took place for every rank or for
none. That key names the last round that did, which is enough, since the next cannot take place before every rank
has read it. All other keys are deleted afterwards.
"""

import contextlib
import json
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from .._compat import distributed
from ..errors import RankError
from .deadlines import GRACE, poll

Message = Any  # Whatever JSON can hold.
StoreState = dict[str, Message]

LONGEST_REASON = 500

_INITIAL = json.dumps({"open": None, "met": None, "failed": None})
POLLS_A_SECOND = 4000  # At most, by all ranks together.
_FEW_RANKS = 32


class RankFailedError(RankError):
    """Another rank has left the call, and said why."""


class AbsentError(RankError):
    """Some rank did not come in time."""


def read_state(store: distributed.Store) -> StoreState:
    return json.loads(store.compare_set("state", "", _INITIAL))  # type: ignore[no-any-return]


def _update(store: distributed.Store, changes: StoreState, condition: Callable[[StoreState], bool]) -> StoreState:
    """Apply the changes atomically if the condition holds. Returns the state afterwards."""
    state = read_state(store)
    while condition(state) and state | changes != state:
        state = json.loads(store.compare_set("state", json.dumps(state), json.dumps(state | changes)))
    return state


def failure_of(call: str, state: StoreState) -> str | None:
    return state["failed"][1] if state["failed"] and state["failed"][0] == call else None


def report_failure(store: distributed.Store, call: str, reason: str) -> None:
    """End all later rounds of a call. The first reason stands."""
    _update(store, {"failed": [call, reason]}, lambda state: failure_of(call, state) is None)


@dataclass
class Participant:
    """One rank in one round."""

    store: distributed.Store
    rank: int
    ranks: list[int]
    message: Message
    decide: Callable[[dict[int, Message]], Message]
    deadline: float
    complain: Callable[[str], str]  # Words the error, given who is absent.
    call: str | None  # The id of the call's first round; None for that round itself.
    step: int
    while_waiting: Callable[[], None]
    reason_to_stop: Callable[[], str | None]  # Why the others will never come, if that is known.
    stop: threading.Event = field(default_factory=threading.Event)
    _reason: str | None = None

    def run(self) -> tuple[str, Message]:
        """Take part in the round, and return its id and its verdict."""
        is_leader = self.rank == self.ranks[0]
        while True:
            round_id = f"{self.call}.{self.step}" if self.call else self._open() if is_leader else self._await_leader()
            try:
                (self._lead if is_leader else self._follow)(round_id)
            finally:
                state = self._close(round_id)
            if state["met"] == round_id:
                return round_id, self._take_verdict(round_id, is_leader)
            self.store.delete_key(f"count/{round_id}")
            if self.call and not self._is_over():
                raise RankFailedError(failure_of(self.call, state))
            if self._is_over():
                raise RankFailedError(self._reason) if self._reason else AbsentError(self._complaint(round_id))
            # Another rank gave up on this first round, and may come again.

    def _is_over(self) -> bool:
        return self.stop.is_set() or time.monotonic() >= self.deadline

    def _wait(self, condition: Callable[[], object]) -> None:
        def ends() -> bool:
            if condition() or self.stop.is_set():
                return True
            self.while_waiting()
            self._reason = self.reason_to_stop()
            if self._reason:
                self.stop.set()
            return self.stop.is_set()

        pause = 1 / POLLS_A_SECOND if self.rank == self.ranks[0] else self._followers_pause
        poll(ends, self.deadline - time.monotonic(), pause, max(0.02, pause))

    @property
    def _followers_pause(self) -> float:
        return min(len(self.ranks) / POLLS_A_SECOND, GRACE)

    def _is_open(self, round_id: str, state: StoreState) -> bool:
        if self.call is None:
            return bool(state["open"] == round_id)
        return state["met"] != round_id and failure_of(self.call, state) is None

    def _open(self) -> str:
        round_id, state = uuid.uuid4().hex[:16], read_state(self.store)
        for earlier in filter(None, (state["open"], state["met"])):  # A killed or slow rank leaves these.
            self.store.delete_key(f"count/{earlier}")
        _update(self.store, {"open": round_id}, lambda _: True)
        return round_id

    def _await_leader(self) -> str:
        while not self._is_over():
            self._wait(lambda: read_state(self.store)["open"])
            if round_id := read_state(self.store)["open"]:
                return str(round_id)
        if self._reason:
            raise RankFailedError(self._reason)
        raise AbsentError(self.complain(f"Rank(s) {self.ranks[:1]}"))

    def _follow(self, round_id: str) -> None:
        self.store.set(f"post/{self.rank}", json.dumps([round_id, self.message]))
        self.store.add(f"count/{round_id}", 1)
        self._wait(lambda: not self._is_open(round_id, read_state(self.store)))

    def _lead(self, round_id: str) -> None:
        others = self.ranks[1:]

        def are_all_here() -> bool:
            return bool(self.store.add(f"count/{round_id}", 0) == len(others))

        self._wait(lambda: are_all_here() or not self._is_open(round_id, read_state(self.store)))
        if self.stop.is_set() or not are_all_here():
            return
        posts = list(map(json.loads, self.store.multi_get([f"post/{rank}" for rank in others])))
        if all(tag == round_id for tag, _ in posts):
            messages = [json.loads(json.dumps(self.message)), *(message for _, message in posts)]
            self.store.set("verdict", json.dumps(self.decide(dict(zip(self.ranks, messages, strict=True)))))
            _update(self.store, {"open": None, "met": round_id}, lambda state: self._is_open(round_id, state))

    def _close(self, round_id: str) -> StoreState:
        """Call the round off, unless it has an outcome."""
        if not self._is_open(round_id, state := read_state(self.store)):
            return state
        changes: StoreState = {"open": None}
        if self.call:
            reason = f"Rank {self.rank} was interrupted." if self.stop.is_set() else self._complaint(round_id)
            changes = {"failed": [self.call, self._reason or reason]}
        return _update(self.store, changes, lambda state: self._is_open(round_id, state))

    def _take_verdict(self, round_id: str, is_leader: bool) -> Message:
        verdict, count = json.loads(self.store.get("verdict")), f"count/{round_id}"
        with contextlib.suppress(dist.DistError):  # The store's host may be done, and gone.
            if not is_leader:
                self.store.delete_key(f"post/{self.rank}")
                self.store.add(count, 1)
            else:  # The leader usually hosts the store, and must not exit before the others have read the verdict.
                if poll(lambda: self.store.add(count, 0) == 2 * (len(self.ranks) - 1), GRACE + self._followers_pause):
                    self.store.delete_key("verdict")
                self.store.delete_key(count)
        return verdict

    def _complaint(self, round_id: str) -> str:
        leader, *others = self.ranks
        if self.rank != leader and len(self.ranks) > _FEW_RANKS:  # If all looked, the traffic would be quadratic.
            return self.complain(f"Some rank (rank {leader} can say which)")
        absent = [rank for rank in others if not self._has_posted(rank, round_id)] or [leader]
        return self.complain(f"Rank(s) {absent[:_FEW_RANKS]}{' and more' if len(absent) > _FEW_RANKS else ''}")

    def _has_posted(self, rank: int, round_id: str) -> bool:
        key = f"post/{rank}"
        return bool(self.store.check([key]) and json.loads(self.store.get(key))[0] == round_id)
