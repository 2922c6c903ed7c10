"""From a step that has failed on some rank, to engines that are in step again and an error that says what happened."""

import traceback
from collections.abc import Iterable
from typing import NoReturn

import torch.distributed as dist

from .._compat import anatomy, optimizers, process_groups, pytorch
from ..distributed import SHORT_WAIT, RankAgreement, collectives
from ..distributed.protocol import AbsentError, RankFailedError
from ..distributed.streams import Synchronization
from ..engine.operation import NEW_GROUPS
from ..engine.view import Engine
from ..errors import DeepSpeedCleanError, PartialUpdateError, RankError, with_causes
from ..memory.capacity import is_out_of_memory
from . import failures, rewinding
from .alarm import Outcome
from .dummies import Dummies
from .failures import Phase, Status, Verdict
from .journal import StoppedError
from .step import Step


def recover(step: Step, raised: BaseException) -> NoReturn:
    """Needs every rank. Undoes what can be undone, and raises what the user is to get."""
    step.stop(raised)
    step.unhook()
    assert step.error is not None
    error = step.error if isinstance(raised, StoppedError) else raised
    earlier = with_causes(step.handled)
    causes = [each for each in with_causes(step.error) if each not in earlier] or [step.error]
    agreement = step.meetings
    try:
        _clear_frames(each for each in with_causes(step.error, raised) if each not in earlier)
        step.start.abandon(step.sharded)
        outcome = step.alarm.outcome() if step.alarm else Outcome(agreement, agreement.rank, [], False, set())
        agreement = outcome.agreement
        verdict = _get_in_step(step, outcome, causes)
        _rewind(step, agreement, verdict)
        is_undone = verdict["phases"] == [Phase.PASSES] and not agreement.is_alone
        differ = is_undone and not step.replicas.make_equal(agreement, dict(verdict["failures"]))
        Synchronization().ends_within(agreement.timeout)  # DeepSpeed reads on other streams.
        agreement.agree("finish")
    except BaseException as lost:
        if step.alarm is not None:
            step.alarm.give_up(reason := f"Rank {agreement.rank} could not recover: {type(lost).__name__}: {lost}")
            agreement.leave(reason)
        if not step.engine.is_running:
            raise error from None
        step.start.edits.finish((), SHORT_WAIT)
        step.start.forget_gathered()
        if step.phase is Phase.PASSES:
            step.start.restore()
        if not isinstance(lost, RuntimeError):
            raise
        raise _without_agreement(step.phase, error if isinstance(error, AbsentError) else lost) from error
    is_own = agreement.rank in dict(verdict["failures"])
    if not isinstance(error, Exception) or (is_own and verdict["phases"] == [Phase.UPDATED]):
        raise error
    raise failures.error_for(verdict, replicas_differ=differ) from (error if is_own else None)


def _clear_frames(errors: Iterable[BaseException]) -> None:
    for error in errors:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            pytorch.clear_frame(frame)


def _get_in_step(step: Step, outcome: Outcome, causes: list[BaseException]) -> Verdict:
    agreement = outcome.agreement
    dummies = Dummies(outcome.unmatched, step.journal.collectives(), agreement.timeout)
    _start(dummies, step.start)
    is_told = any(isinstance(each, RankFailedError | AbsentError) for each in causes)
    status = Status(
        failure=failures.describe(causes, is_first=outcome.first_rank == agreement.rank),
        is_consequence=is_told or (step.was_stopped and outcome.is_ahead),
        phase=step.phase,
        sharded=list(step.sharded),
        has_edited=step.has_edited or step.start.edits.has_any,
        edit_counts=step.start.edits.counts(),
    )
    verdict: Verdict = agreement.agree("report", status, failures.decide)
    dummies.finish()
    if not Synchronization().ends_within(agreement.timeout):
        raise RankError(f"The GPU was still busy after {agreement.timeout:g} s.")
    used = (group for group in process_groups.all_groups() if collectives.name_of(group) in outcome.groups)
    collectives.check_in_step(agreement, used)
    return verdict


def _start(dummies: Dummies, start: rewinding.Start) -> None:
    """Start the dummies in the device's memory, after making room if need be, and otherwise in the host's."""
    for make_room in (start.release_graphs, None):
        try:
            return dummies.start()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        if make_room is not None:
            make_room()
    return dummies.start(in_host_memory=True)


def _rewind(step: Step, agreement: RankAgreement, verdict: Verdict) -> None:
    step.start.abandon(verdict["sharded"])  # Again, since collectives have been writing meanwhile.
    step.start.edits.finish(verdict["uneven_edits"], agreement.timeout)
    step.start.release_graphs()
    if verdict["has_edited"]:
        step.start.forget_gathered()
    if verdict["phases"] == [Phase.PASSES]:
        step.start.restore()
    elif Phase.UPDATING in verdict["phases"]:
        _exchange_weights(step.engine, agreement.timeout)


def _exchange_weights(engine: Engine, timeout: float) -> None:
    """Give each rank the others' parts of the weights, where the update's all-gather has brought a dummy's."""
    wrapper = anatomy.wrapper_of(engine.raw)
    messages = [
        (values, rank, part.group)
        for part, buffer in zip(optimizers.master_parts(wrapper), optimizers.weight_buffers(wrapper), strict=False)
        if part.group is not None and buffer is not None
        for values, rank in zip(
            buffer.data.split(part.flat.numel()), dist.get_process_group_ranks(part.group), strict=False
        )
    ]
    collectives.broadcast(messages, timeout)


def _without_agreement(phase: Phase, lost: RuntimeError) -> DeepSpeedCleanError:
    reason = f"The ranks could not agree on this step. {lost}"
    if phase is Phase.UPDATING:
        return PartialUpdateError(f"{reason} This rank's update had begun. {failures.WHAT_IS_LEFT}")
    state = "has taken the step" if phase is Phase.UPDATED else "is as it was before the block"
    return RankError(f"{reason} This rank's engine {state}. {NEW_GROUPS}")
