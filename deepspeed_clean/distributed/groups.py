"""Destroying the process groups that DeepSpeed made for one model, once nothing uses them.

With NCCL that is a collective, so all ranks agree on it first. If they do not all come, the groups wait for the next
teardown or engine.
"""

import itertools
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch.distributed as dist
from deepspeed.runtime.engine import DeepSpeedEngine

from .. import heap
from .._compat import distributed, group_caches
from . import collectives, hosts, streams
from .agreement import RankAgreement
from .deadlines import SHORT_WAIT, log
from .protocol import AbsentError, Message

_NUMBERS_PER_WORLD = 1_000_000

_worlds = itertools.count(1)
_kept_stores: list[object] = []


class _Family(NamedTuple):
    """Groups that were made together, and go together."""

    kind: str
    groups: list[dist.ProcessGroup]


_families: list[_Family] = []


def track(found: Iterable[tuple[str, Iterable[Any]]]) -> None:
    known = {dist.group.WORLD, *(group for family in _families for group in family.groups)}
    for kind, groups in found:
        if fresh := [g for g in dict.fromkeys(groups) if distributed.is_alive(g) and g not in known]:
            _families.append(_Family(kind, fresh))
            known.update(fresh)


def destroy_unused(running: Iterable[DeepSpeedEngine], timeout: float, *, cached_too: bool) -> bool:
    """Needs every rank, but waits only briefly. False if unused groups are left.

    The groups of the running engines stay. Those that DeepSpeed would hand to the next go only with `cached_too`.
    """
    _families[:] = [family for family in _families if all(map(distributed.is_alive, family.groups))]
    if not (unused := _unused(running, cached_too)):
        return True
    agreement = RankAgreement(range(hosts.world_size()), timeout, "the release of process groups", channel="groups/")
    message = [(family.kind, [(collectives.name_of(g), g.size()) for g in family.groups]) for family in unused]
    try:
        kinds, disputed = agreement.agree("groups", message, _decide, seconds=SHORT_WAIT)
    except AbsentError:
        return False
    agreed = [f for f in unused if f.kind in kinds and set(map(collectives.name_of, f.groups)).isdisjoint(disputed)]
    groups = [group for family in agreed for group in family.groups]
    _families[:] = [family for family in _families if family not in agreed]
    group_caches.forget(groups.__contains__)
    log("destroying %d process groups", len(groups))
    task = streams.task(lambda: [dist.destroy_process_group(group) for group in groups])
    task.result_within(timeout, f"Destroying the model's process groups outlasted the timeout of {timeout:g} s.")
    return len(agreed) == len(unused)


def _unused(running: Iterable[DeepSpeedEngine], cached_too: bool) -> list[_Family]:
    def without(families: list[_Family], used: set[dist.ProcessGroup]) -> list[_Family]:
        return [family for family in families if used.isdisjoint(family.groups)]

    if not _families:
        return []
    idle = without(_families, group_caches.of_engines(running) | (set() if cached_too else group_caches.cached()))
    return idle and heap.without_garbage(lambda: without(idle, group_caches.of_models()), lambda free: free != idle)


def _decide(messages: Mapping[int, Message]) -> tuple[list[str], list[str]]:
    """Return the kinds that every rank offers, and the groups that not all of their members offer."""
    kinds = set.intersection(*({kind for kind, _ in message} for message in messages.values()))
    votes = Counter(tuple(group) for message in messages.values() for _, groups in message for group in groups)
    return sorted(kinds), [name for (name, size), count in votes.items() if count < size]


def prepare_to_rejoin(engines: Iterable[DeepSpeedEngine]) -> None:
    """Needs every rank, and waits for none. Call it before these engines are released."""
    has_ended = not dist.is_initialized() and group_caches.has_had_a_world() and not distributed.next_group_number()
    if has_ended and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        distributed.set_next_group_number(next(_worlds) * _NUMBERS_PER_WORLD)
        # Rank 0's server ends with the last group, and a quick rank may have connected to it again by then.
        if groups := group_caches.of_engines(engines) | group_caches.cached():
            _kept_stores[:] = [distributed.store_of(groups.pop())]
