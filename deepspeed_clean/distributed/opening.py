"""The opening round of a call. What one rank knows, all learn at once, before anything has changed."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypedDict

import torch.distributed as dist

from .. import errors
from . import collectives
from .collectives import GroupState
from .protocol import Message

TOPIC = "start"
DIFFERENT_MODELS = (
    "The ranks passed different models, or have different GatheredParameters blocks open. Nothing was changed."
)


class Request(TypedDict):
    """One rank's message."""

    call: str  # With its options.
    layout: int
    refusal: tuple[str, str] | None  # The class and the text of the error that every rank is to raise.
    groups: dict[str, GroupState]


def checksum(entries: object) -> int:
    return zlib.crc32(repr(entries).encode())


def request(
    call: str, layout: int, refusal: errors.DeepSpeedCleanError | None, groups: Iterable[dist.ProcessGroup]
) -> Request:
    error = None if refusal is None else (type(refusal).__name__, str(refusal))
    return Request(call=call, layout=layout, refusal=error, groups=states_of(groups))


def states_of(groups: Iterable[dist.ProcessGroup]) -> dict[str, GroupState]:
    return {collectives.name_of(group): collectives.state_of(group) for group in groups}


def decide(requests: Mapping[int, Request]) -> Message:
    """Return a verdict that has either an error, or the result of `compare_groups`."""
    first_ranks = {each["call"]: rank for rank, each in reversed(list(requests.items()))}
    if len(first_ranks) > 1:
        calls = "; ".join(f"rank {rank}: {call}" for call, rank in sorted(first_ranks.items(), key=lambda x: x[1]))
        text = f"The ranks made different calls, or passed different options ({calls}). Nothing was changed."
        return {"error": ("RankError", text)}
    if refusal := next((each["refusal"] for each in requests.values() if each["refusal"]), None):
        return {"error": refusal}
    if len({each["layout"] for each in requests.values()}) > 1:
        return {"error": ("RankError", DIFFERENT_MODELS)}
    return compare_groups([each["groups"] for each in requests.values()])


def compare_groups(each_ranks: Sequence[Mapping[str, GroupState]]) -> Message:
    """Return whether the process groups are in step, and the all-gathers that an abandoned series owes on each."""
    states = defaultdict(list)
    for groups in each_ranks:
        for name, state in groups.items():
            states[name].append(state)
    owed = {name: [state["owed"] for state in found if state["owed"]] for name, found in states.items()}
    return {
        "are_even": all(map(collectives.are_even, states.values())),
        "owed": {name: _widest(found) for name, found in owed.items() if found},
    }


def _widest(owed: list[Sequence[int]]) -> tuple[int, int, int]:
    return min(each[0] for each in owed), max(each[1] for each in owed), owed[0][2]


def unless_refused(verdict: Message) -> Message:
    """Return the verdict, or raise its error."""
    if "error" in verdict:
        kind, text = verdict["error"]
        raise getattr(errors, kind)(text)
    return verdict
