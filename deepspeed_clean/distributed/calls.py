"""Telling the other ranks that this one has left a call, or is waiting in another.

A round of agreement sees only the ranks that join it. So each public call has an id, which the ranks work out alike
without a message. A rank that raises leaves its reason in the store under that id, and ranks that wait look there.
"""

import json
import os
import sys
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch.distributed as dist

from .._compat import distributed
from ..errors import RankError
from . import hosts
from .deadlines import GRACE, SHORT_WAIT, Task, poll
from .protocol import LONGEST_REASON, Message, RankFailedError

FINISHED = "Rank 0 has finished this call without the others: it had all the weights."


@dataclass
class Call:
    name: str
    id: str


_open: ContextVar[tuple[Call, ...]] = ContextVar("open_calls", default=())
_made = Counter[str]()  # By name, since all ranks last met.
_last_meeting = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")  # The store can outlive a job that is restarted.


def current() -> tuple[Call, ...]:
    """Return this thread's open calls, the outermost first. A load can have a stream inside it."""
    return _open.get()


def is_open(name: str) -> bool:
    return any(call.name == name for call in current())


@contextmanager
def collective(name: str, *, is_preparation: bool = False) -> Iterator[Call]:
    """Mark a call that other ranks may be making too. If it raises, they do not wait for this rank.

    A preparation counts as the call that follows it, unless it raises. So does a part of a call of the same name.
    """
    if _open.get() and _open.get()[-1].name == name:
        yield _open.get()[-1]
        return
    outer, call = _open.get(), Call(name, f"{_last_meeting}/{name}/{_made[name]}")
    if not is_preparation:
        _made[name] += 1
    try:
        _open.set((*outer, call))
        yield call
    except BaseException as error:
        if is_preparation:
            _made[name] += 1
        if not isinstance(error, RankFailedError):
            _end(call, f"Rank {hosts.rank()} failed in {name}: {type(error).__name__}: {error}")
        raise
    finally:
        _open.set(outer)


def note_meeting(calls: Sequence[Call], meeting: str, ranks: Sequence[int]) -> None:
    """Name the open calls after a round, so that calls which some rank made alone no longer count."""
    global _last_meeting
    for call in calls:
        call.id = f"{meeting}/{call.name}"
    if len(ranks) == hosts.world_size():
        _last_meeting = meeting
        _made.clear()


def finish_alone() -> None:
    """Say that rank 0 has done this call's work, for any rank that waits for it now or later."""
    _end(current()[-1], FINISHED)


def give_up(call: Call, reason: str) -> None:
    """End the waits of other ranks in this call, and in those inside it. It blocks for as long as the store does."""
    _post(_store(), call.id, reason)


def wait_for_rank0(timeout: float) -> None:
    """Wait until rank 0 has called `finish_alone`, and raise if it failed."""
    store, call = _store(), current()[-1]
    task = Task(lambda: poll(lambda: _outcome(store, [call]), timeout) and _outcome(store, [call]))
    if not (task.wait(timeout + GRACE) and (task.error or task.result())):
        raise RankError(f"Rank 0 did not finish {call.name} within the timeout of {timeout:g} s.")
    # Rank 0 often hosts the store, and may have ended after its work.
    if not isinstance(task.error, dist.DistError) and task.result() != FINISHED:
        raise RankFailedError(task.result())


def _store() -> distributed.Store:
    return distributed.shared_store("calls")


def _end(call: Call, reason: str) -> None:
    if hosts.world_size() > 1 and not sys.is_finalizing():
        store = _store()
        Task(lambda: _post(store, call.id, reason)).wait(GRACE / 2)


def _post(store: distributed.Store, call_id: str, reason: str) -> None:
    store.compare_set(f"ended/{call_id}", "", reason[:LONGEST_REASON])  # The first reason stands.


def _read(store: distributed.Store, key: str) -> str | None:
    return store.get(key).decode(errors="replace") if store.check([key]) else None


def _outcome(store: distributed.Store, calls: Sequence[Call]) -> str | None:
    return next(filter(None, (_read(store, f"ended/{call.id}") for call in calls)), None)


class Lookout:
    """Finds out, for a rank that waits in one round, whether the wait is in vain. Its methods block on the store.

    It starts after a short wait, because a rank that has failed may be calling again. Each rank looks only at the
    next one, so the traffic is linear in the ranks.
    """

    def __init__(self, calls: Sequence[Call], rank: int, ranks: Sequence[int], round_name: str) -> None:
        self._calls, self._rank, self._store = calls, rank, _store()
        self._next = ranks[(ranks.index(rank) + 1) % len(ranks)]
        self._own: dict[str, Message] = {
            "round": round_name,
            "ranks": None if len(ranks) == hosts.world_size() else list(ranks),
            "name": calls[-1].name,
            "wait": uuid.uuid4().hex,
            "looks": 0,
        }
        self._seen: dict[str, Message] = {}
        self._due = time.monotonic() + SHORT_WAIT

    def reason_to_stop(self) -> str | None:
        if time.monotonic() < self._due:
            return None
        self._due = time.monotonic() + GRACE / 2
        self._own["looks"] += 1
        self._store.set(f"waiting/{self._rank}", json.dumps({**self._own, "id": self._calls[-1].id}))
        other = json.loads(_read(self._store, f"waiting/{self._next}") or "{}")
        if self._waits_elsewhere(other):
            reason = (
                f"The ranks are making different calls: rank {self._rank} waits in {self._own['name']}, and rank "
                f"{self._next} in {other['name']}. Make the same one on each."
            )
            for call_id in (other["id"], self._calls[-1].id):
                _post(self._store, call_id, reason)
        self._seen = other
        return _outcome(self._store, self._calls)

    def _waits_elsewhere(self, other: dict[str, Message]) -> bool:
        """Return whether the other rank waits for this one in another round.

        An entry stays after its wait, so it counts only while it is being renewed.
        """
        if not other or other["wait"] != self._seen.get("wait") or other["looks"] == self._seen["looks"]:
            return False
        return other["round"] != self._own["round"] and (other["ranks"] is None or self._rank in other["ranks"])
