"""What the ranks tell each other before a teardown changes anything, and what they conclude from it."""

from dataclasses import dataclass

import torch.distributed as dist

from .._compat import distributed
from ..distributed import SHORT_WAIT, RankAgreement, collectives, opening, poll
from ..distributed.protocol import AbsentError, Message
from ..distributed.streams import Synchronization
from ..errors import RankError
from ..memory import capacity
from . import claims, turns

LONGEST_QUEUE = 30.0  # Seconds of work on a GPU. Beyond that it is taken to be waiting for another rank.

_USE_RANK0 = "To keep the weights on rank 0 alone, pass weights='rank0' on every rank."


class TeardownRequest(opening.Request):
    """One rank's message."""

    model: str  # Tells ZeRO-3 models apart.
    engine: int  # Tells engines apart, unless the ranks have registered different numbers of hooks.
    can_go_alone: bool
    has_engine: bool
    demand: capacity.Demand
    fallback: capacity.Demand | None  # For keeping the shards, where that may be done if the weights do not fit.


@dataclass(frozen=True)
class Conclusion:
    shortfall: str | None = None
    shards_fit: bool = False
    is_out_of_step: bool = False  # On some rank a collective does not end, and an engine is still running.
    is_stuck: bool = False  # On some rank a collective blocks the GPU.
    needs_private_group: bool = False


def reach(
    agreement: RankAgreement, request: TeardownRequest, groups: list[dist.ProcessGroup], device: Synchronization
) -> Conclusion:
    """Needs the ranks of the agreement, though one that discards goes on without them if none wants its shards."""
    if agreement.is_alone:
        return Conclusion(*_unless_refused(_decide({agreement.rank: request})))
    key = request["model"] or f"engine {request['engine']}"
    watched = [*groups, dist.group.WORLD] if dist.group.WORLD is not None else groups
    message = {**request, "key": key, "threads": turns.announce(key), **_state(watched, groups, device, 0.01)}
    if request["can_go_alone"]:
        if (verdict := _agree_or_go_alone(agreement, message)) is not None:
            _unless_refused(verdict)
        return Conclusion()
    verdict = agreement.agree(
        opening.TOPIC, message, _decide, while_waiting=claims.renewer(request["model"], request["call"])
    )
    room, steps = _unless_refused(verdict), verdict["steps"]
    if steps["is_busy"]:
        steps = _settle(agreement, steps, watched, groups, device)
    return Conclusion(
        *room,
        is_out_of_step=steps["is_busy"] and verdict["has_engine"],
        is_stuck=steps["is_stuck"],
        needs_private_group=steps["is_busy"] or not steps["are_even"],
    )


def _agree_or_go_alone(agreement: RankAgreement, message: Message) -> Message:
    """Return the verdict, or None if this rank may discard its part without one."""
    try:
        verdict = agreement.agree(opening.TOPIC, message, _decide, seconds=SHORT_WAIT)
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
        return agreement.agree(opening.TOPIC, message, _decide, seconds=agreement.timeout - SHORT_WAIT)
    except AbsentError:
        raise refusal from None


def _unless_refused(verdict: Message) -> tuple[str | None, bool]:
    if "chosen" in verdict:
        raise turns.OutOfTurnError(opening.DIFFERENT_MODELS, verdict["chosen"])
    opening.unless_refused(verdict)
    return verdict.get("shortfall"), verdict.get("shards_fit", False)


def _decide(messages: dict[int, Message]) -> Message:
    """Add to the opening round of every call: whose turn it is, and whether the weights fit."""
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
    if "error" in (verdict := opening.decide(messages)):
        kind, text = verdict["error"]
        is_discarding_alone = differ("call") and any("'discard'" in each["call"] for each in requests)
        return {"error": (kind, f"{text} {_USE_RANK0}" if is_discarding_alone else text)}
    fallbacks = [each["fallback"] for each in requests]
    return {
        "shortfall": capacity.shortfall(each["demand"] for each in requests),
        "shards_fit": all(fallbacks) and not capacity.shortfall(fallbacks),
        "has_engine": any(each["has_engine"] for each in requests),
        "steps": _compare_steps(messages) if len(requests) > 1 else None,
    }


def _state(
    watched: list[dist.ProcessGroup], groups: list[dist.ProcessGroup], device: Synchronization, seconds: float
) -> Message:
    is_stuck = not device.ends_within(seconds)
    is_busy = is_stuck or collectives.are_running(groups)
    return {"groups": opening.states_of(watched), "is_stuck": is_stuck, "is_busy": is_busy}


def _compare_steps(messages: dict[int, Message]) -> Message:
    return opening.compare_groups([message["groups"] for message in messages.values()]) | {
        "is_busy": any(message["is_busy"] for message in messages.values()),
        "is_stuck": any(message["is_stuck"] for message in messages.values()),
    }


def _settle(
    agreement: RankAgreement,
    steps: Message,
    watched: list[dist.ProcessGroup],
    groups: list[dist.ProcessGroup],
    device: Synchronization,
) -> Message:
    """Make up what an abandoned gather left uneven, let running collectives end, and compare again."""
    with agreement.attempt("finish its collectives"):
        for group in filter(distributed.is_alive, groups):
            if owed := steps["owed"].get(collectives.name_of(group)):
                collectives.catch_up(group, owed, agreement.timeout)
        # Where the counts differ, a collective that is still running will hardly end.
        seconds = min(agreement.timeout / 2, LONGEST_QUEUE if steps["are_even"] or steps["owed"] else SHORT_WAIT)
        poll(lambda: device.ends_within(0) and not collectives.are_running(groups), seconds)
        return agreement.agree("settle", _state(watched, groups, device, 0), _compare_steps)
