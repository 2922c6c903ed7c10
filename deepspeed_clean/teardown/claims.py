"""A note in the store that a rank wants its part of a model, for a rank that is about to discard another part alone.

A claim carries the time and lapses after a few seconds, so one from a killed job does no harm.
"""

import json
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch.distributed as dist

from .._compat import distributed
from ..distributed.deadlines import GRACE, SHORT_WAIT, Task, log

_KEY = "claim"
_RENEW_AFTER = 0.25


class Claim(NamedTuple):
    rank: int
    model: str
    call: str
    is_waiting: bool  # The rank waits for the others, to gather the weights.
    made: float


def _post(model: str, call: str, is_waiting: bool) -> Callable[[], None]:
    store, rank = distributed.shared_store(_KEY), dist.get_rank()
    return lambda: store.set(_KEY, json.dumps(Claim(rank, model, call, is_waiting, time.time())))


def make(model: str, call: str) -> None:
    """Leave a claim, for a rank that keeps its part and waits for nobody."""
    log("writing a claim to the store")
    Task(_post(model, call, False)).wait(GRACE)


def renewer(model: str, call: str) -> Callable[[], None]:
    """Return what a rank calls again and again while it waits for the others."""
    post, due = _post(model, call, True), time.monotonic() + _RENEW_AFTER

    def renew() -> None:
        nonlocal due
        if time.monotonic() >= due:
            post()
            due = time.monotonic() + GRACE

    return renew


def by_another(ranks: Collection[int]) -> Claim | None:
    """Return the current claim of one of these ranks, if there is one and the store answers."""
    log("reading claims from the store")
    store = distributed.shared_store(_KEY)
    task = Task(lambda: store.get(_KEY) if store.check([_KEY]) else b"")
    if not task.wait(GRACE) or task.error or not task.result():
        return None
    claim = Claim(*json.loads(task.result()))
    is_current = time.time() - claim.made < 2 * SHORT_WAIT
    return claim if is_current and claim.rank in ranks and claim.rank != dist.get_rank() else None
