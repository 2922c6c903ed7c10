"""What the ranks tell each other before a teardown changes anything, and what they conclude from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import torch.distributed as dist

from .._compat import distributed
from ..errors import NoWeightsError, OptionError, RankError
from ..ranks import SHORT_WAIT, RankAgreement, claims, collectives, poll, turns
from ..ranks.collectives import GroupState
from ..ranks.protocol import AbsentError
from ..ranks.streams import Synchronization
from . import capacity

LONGEST_QUEUE = 30.0  # Seconds of work on a GPU. Beyond that it is taken to be waiting for another rank.

_ERRORS = {kind.__name__: kind for kind in (NoWeightsError, OptionError, RankError)}
_DIFFERENT_MODELS = (
    "The ranks are releasing different models, or have different GatheredParameters blocks open. Nothing was changed."
)
_USE_RANK0 = "To keep the weights on rank 0 alone, pass weights='rank0' on every rank."


class Request(TypedDict):
    """One rank's message."""

    call: str
    model: str  # Tells ZeRO-3 models apart.
    engine: int  # Tells engines apart, unless the ranks have registered different numbers of hooks.
    layout: str
    can_go_alone: bool
    has_engine: bool
    refusal: tuple[str, str] | None  # An error's class and text.
    demand: capacity.Demand
    fallback: capacity.Demand | None  # For keeping the shards, where that may be done if the weights do not fit.


@dataclass(frozen=True)
class Verdict:
    shortfall: str | None = None
    shards_fit: bool = False
    is_out_of_step: bool = False  # On some rank a collective does not end, and an engine is still running.
    is_stuck: bool = False  # On some rank a collective blocks the GPU.
    needs_private_group: bool = False


def reach(
    agreement: RankAgreement, request: Request, groups: list[dist.ProcessGroup], device: Synchronization
) -> Verdict:
    """Needs the ranks of the agreement, though one that discards goes on without them if none wants its shards."""
    if agreement.is_alone:
        return Verdict(*_unless_refused(_decide({agreement.rank: request})))
    key = request["model"] or f"engine {request['engine']}"
    watched = [*groups, dist.group.WORLD] if dist.group.WORLD is not None else groups
    message = {**request, "key": key, "threads": turns.announce(key), **_state(watched, groups, device, 0.01)}
    if request["can_go_alone"]:
        if (verdict := _agree_or_go_alone(agreement, message)) is not None:
            _unless_refused(verdict)
        return Verdict()
    verdict = agreement.agree(
        "start", message, _decide, while_waiting=claims.renewer(request["model"], request["call"])
    )
    room, steps = _unless_refused(verdict), verdict["steps"]
    if steps["is_busy"]:
        steps = _settle(agreement, steps, watched, groups, device)
    return Verdict(
        *room,
        is_out_of_step=steps["is_busy"] and verdict["has_engine"],
        is_stuck=steps["is_stuck"],
        needs_private_group=steps["is_busy"] or not steps["are_even"],
    )


def _agree_or_go_alone(agreement: RankAgreement, message: dict[str, Any]) -> Any:
    """The verdict, or None if this rank may discard its part without one."""
    try:
        verdict = agreement.agree("start", message, _decide, seconds=SHORT_WAIT)
        if "chosen" not in verdict:
            return verdict
    except AbsentError:
        pass
    claim = claims.by_another(agreement.ranks)
    if claim is None or claim.model != message["model"] or not (claim.is_waiting or message["has_engine"]):
        return None
    refusal = RankError(
        f"Rank {claim.rank} has just called it with {claim.call}, and needs what weights='discard' would drop here. "
        f"Nothing was changed. {_USE_RANK0}"
    )
    if not claim.is_waiting or agreement.call is not None or agreement.timeout <= SHORT_WAIT:
        raise refusal
    try:  # If the rest come, that rank hears the refusal too.
        return agreement.agree("start", message, _decide, seconds=agreement.timeout - SHORT_WAIT)
    except AbsentError:
        raise refusal from None


def _unless_refused(verdict: dict[str, Any]) -> tuple[str | None, bool]:
    if "chosen" in verdict:
        raise turns.OutOfTurnError(_DIFFERENT_MODELS, verdict["chosen"])
    if "error" in verdict:
        kind, text = verdict["error"]
        raise _ERRORS[kind](text)
    return verdict.get("shortfall"), verdict.get("shards_fit", False)


def _decide(messages: dict[int, Any]) -> dict[str, Any]:
    requests = list(messages.values())

    def differ(field: str) -> bool:
        return any(each[field] != requests[0][field] for each in requests)

    if all(each["can_go_alone"] for each in requests):
        return {}
    if len(requests) > 1 and differ("key"):
        if any(each["threads"] for each in requests):  # Another thread may have come for the same model.
            return {"chosen": turns.choose([each["threads"] or [each["key"]] for each in requests])}
        if differ("model") and any(each["can_go_alone"] for each in requests):
            return {"chosen": None}
    if differ("call"):
        firsts = {message["call"]: rank for rank, message in reversed(messages.items())}
        listing = "; ".join(f"rank {rank}: {call}" for call, rank in sorted(firsts.items(), key=lambda item: item[1]))
        advice = f" {_USE_RANK0}" if "'discard'" in listing else ""
        return {
            "error": ("RankError", f"The ranks passed different options ({listing}). Nothing was changed.{advice}")
        }
    if refusal := next((each["refusal"] for each in requests if each["refusal"]), None):
        return {"error": refusal}
    if differ("layout"):
        return {"error": ("RankError", _DIFFERENT_MODELS)}
    fallbacks = [each["fallback"] for each in requests]
    return {
        "shortfall": capacity.shortfall(each["demand"] for each in requests),
        "shards_fit": all(fallbacks) and not capacity.shortfall(fallbacks),
        "has_engine": any(each["has_engine"] for each in requests),
        "steps": _compare_steps(messages) if len(requests) > 1 else None,
    }


def _state(
    watched: list[dist.ProcessGroup], groups: list[dist.ProcessGroup], device: Synchronization, seconds: float
) -> dict[str, Any]:
    is_stuck = not device.ends_within(seconds)
    return {
        "groups": {collectives.name_of(group): collectives.state_of(group) for group in watched},
        "is_stuck": is_stuck,
        "is_busy": is_stuck or collectives.are_running(groups),
    }


def _compare_steps(messages: dict[int, Any]) -> dict[str, Any]:
    states: dict[str, list[GroupState]] = {}
    for message in messages.values():
        for name, state in message["groups"].items():
            states.setdefault(name, []).append(state)
    owed = {name: [state["owed"] for state in found if state["owed"]] for name, found in states.items()}
    return {
        "are_even": all(map(collectives.are_even, states.values())),
        "is_busy": any(message["is_busy"] for message in messages.values()),
        "is_stuck": any(message["is_stuck"] for message in messages.values()),
        "owed": {name: _widest(found) for name, found in owed.items() if found},
    }


def _widest(owed: list[Sequence[int]]) -> tuple[int, int, int]:
    return min(each[0] for each in owed), max(each[1] for each in owed), owed[0][2]


def _settle(
    agreement: RankAgreement,
    steps: dict[str, Any],
    watched: list[dist.ProcessGroup],
    groups: list[dist.ProcessGroup],
    device: Synchronization,
) -> Any:
    """Make up what an abandoned gather left uneven, let running collectives end, and compare again."""
    with agreement.attempt("finish its collectives"):
        for group in filter(distributed.is_alive, groups):
            if owed := steps["owed"].get(collectives.name_of(group)):
                collectives.catch_up(group, owed, agreement.timeout)
        # Where the counts differ, a collective that is still running will hardly end.
        seconds = min(agreement.timeout / 2, LONGEST_QUEUE if steps["are_even"] or steps["owed"] else SHORT_WAIT)
        poll(lambda: device.ends_within(0) and not collectives.are_running(groups), seconds)
        return agreement.agree("settle", _state(watched, groups, device, 0), _compare_steps)
