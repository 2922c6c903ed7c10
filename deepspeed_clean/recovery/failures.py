"""What the ranks tell each other about a step, and the error that follows from that."""

from collections.abc import Collection, Mapping
from enum import IntEnum
from typing import TypedDict

from ..distributed.protocol import LONGEST_REASON
from ..errors import DeepSpeedCleanError, OptionError, PartialUpdateError, RankError, StepFailedError
from ..memory.capacity import is_out_of_memory
from .shard_edits import uneven_among

WHAT_IS_LEFT = (
    "Each weight has its value from either before or after this step, and deepspeed_clean.save_weights() or "
    "release() still gives them. The optimizer's state is not to be trusted: to train on, restore a snapshot or load "
    "a checkpoint."
)


class Phase(IntEnum):
    PASSES = 0  # Nothing lasting has changed.
    UPDATING = 1
    UPDATED = 2
    ENDED = 3  # Every rank has come to the end of the block.


class MisuseError(OptionError):
    """The block holds something that it could not undo, so repeating it would not help."""


class Failure(TypedDict):
    text: str
    is_first: bool
    out_of_memory: bool
    is_misuse: bool


class Status(TypedDict):
    """One rank's message."""

    failure: Failure
    is_consequence: bool  # It has only been stopped, or has tripped over a dummy's values.
    phase: int
    sharded: list[int]  # The numbers of the ZeRO-3 models that have run.
    has_edited: bool
    edit_counts: dict[str, int]


class Verdict(TypedDict):
    failures: list[tuple[int, Failure]]  # Of the ranks that failed by themselves.
    reason: tuple[int, Failure]  # The first of those, if there is any.
    phases: list[int]
    sharded: list[int]
    has_edited: bool
    uneven_edits: list[str]


def describe(errors: Collection[BaseException], *, is_first: bool) -> Failure:
    """Describe an error, which is followed by its causes."""
    error = next(iter(errors))
    return Failure(
        text=f"{type(error).__name__}: {error}"[:LONGEST_REASON].removesuffix(": "),
        is_first=is_first,
        out_of_memory=any(map(is_out_of_memory, errors)),
        is_misuse=isinstance(error, MisuseError),
    )


def decide(statuses: Mapping[int, Status]) -> Verdict:
    first = min(
        statuses, key=lambda rank: (statuses[rank]["is_consequence"], not statuses[rank]["failure"]["is_first"])
    )
    return Verdict(
        failures=[(rank, each["failure"]) for rank, each in statuses.items() if not each["is_consequence"]],
        reason=(first, statuses[first]["failure"]),
        phases=sorted({each["phase"] for each in statuses.values()}),
        sharded=sorted({number for each in statuses.values() for number in each["sharded"]}),
        has_edited=any(each["has_edited"] for each in statuses.values()),
        uneven_edits=uneven_among([each["edit_counts"] for each in statuses.values()]),
    )


def error_for(verdict: Verdict, *, replicas_differ: bool) -> DeepSpeedCleanError:
    (rank, first), ranks = verdict["reason"], sorted(rank for rank, _ in verdict["failures"])
    reason = f"Rank {rank}: {first['text']}"
    if replicas_differ:
        return PartialUpdateError(
            "The step has been undone, but only some ranks had edited parameters that the engine does not train. Each "
            f"rank keeps its values of those. Make them equal, such as with a broadcast, and train on. {reason}"
        )
    if verdict["phases"] == [Phase.PASSES]:
        if not ranks:
            return RankError(f"The step has been undone on every rank. {reason}")
        if first["is_misuse"]:
            return OptionError(f"{first['text'].removeprefix('MisuseError: ')} Nothing was changed.")
        out_of_memory = all(each["out_of_memory"] for _, each in verdict["failures"])
        return StepFailedError(
            f"The step failed on rank(s) {ranks}, and has been undone. {reason}", ranks, out_of_memory
        )
    if verdict["phases"] == [Phase.UPDATED]:
        return RankError(f"Every rank has taken the step. After it, the block failed on rank(s) {ranks}. {reason}")
    return PartialUpdateError(f"The update failed on rank(s) {ranks} after it had begun. {WHAT_IS_LEFT} {reason}")
