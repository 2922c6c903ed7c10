"""The frame around every public call: its deadline, its opening round, its errors and its last round."""

import contextlib
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from .._compat import features, group_caches
from ..distributed import calls, collectives, opening
from ..distributed.agreement import RankAgreement
from ..distributed.deadlines import seconds_in
from ..distributed.streams import Synchronization
from ..errors import DeepSpeedCleanError, DoesNotFitError, NoWeightsError, OptionError, RankError, SaveError
from ..shards import edits
from . import support
from .model import Model
from .view import Engine, parameters_in

_UNCHANGED = "Nothing was changed."
NEW_GROUPS = (
    "deepspeed_clean.release() still gives the weights. To train on, start a new engine on new process groups."
)


class Operation:
    """One rank's side of a call. Until `open` or `include` names other ranks, it is alone."""

    def __init__(self, name: str, timeout: float) -> None:
        self.name, self.timeout = name, timeout
        self.agreement = RankAgreement((), timeout, name)
        self.has_changed = False  # From then on an error no longer means that nothing has changed.
        self.needs_last_round = False

    def include(self, ranks: Iterable[int], advice: str = "") -> RankAgreement:
        """Make these the ranks of the call. If it raises here, they raise at their next round."""
        self.agreement = RankAgreement(ranks, self.timeout, self.name, advice, channel=f"{self.name}/")
        return self.agreement

    def open(
        self,
        verb: support.Verb,
        model: Model,
        ranks: Iterable[int] = (),
        *,
        options: str = "",
        layout: Callable[[], object] = tuple,
        groups: Sequence[dist.ProcessGroup] = (),
    ) -> bool:
        """Needs these ranks. Raises on all of them, unless all make one call on one model and none refuses it.

        `layout` describes the model alike on every rank, and may refuse too. Returns whether the groups are in step.
        """
        agreement, call = self.include(ranks), f"{verb} {options}".strip()
        try:
            support.check(verb, model)
            request = opening.request(call, opening.checksum(layout()), None, groups)
        except (OptionError, NoWeightsError) as error:
            reason = RankError(f"Rank {agreement.rank} failed in {self.name}: {type(error).__name__}: {error}")
            with contextlib.suppress(RankError):
                agreement.agree(opening.TOPIC, opening.request(call, 0, reason, ()), opening.decide)
            raise
        self._wait_for_updates(model)
        verdict = opening.unless_refused(agreement.agree(opening.TOPIC, request, opening.decide))
        self.needs_last_round = True
        return bool(verdict["are_even"])

    def _wait_for_updates(self, model: Model) -> None:
        if not Synchronization().ends_within(self.timeout):
            raise RankError(
                f"The GPU was still busy after {self.timeout:g} s. A collective may be waiting for another rank."
            )
        for engine in model.current:
            features.wait_for_updates(engine.raw)
        edits.write_back(parameters_in(model.given))

    def check_groups(self, engine: Engine) -> None:
        """Needs every rank. Raises on all of them if the engine could not train on, because a group has failed."""
        collectives.check_in_step(self.agreement, group_caches.used_in_training(engine.raw), NEW_GROUPS)

    def commit(self, message: object, write: Callable[[], None], if_broken: str) -> bool:
        """Needs the call's ranks. Either all write, or none does. Returns which; they do if their messages are equal.

        `write` must bear being repeated.
        """

        def change() -> None:
            self.has_changed = True
            write()

        return self.agreement.commit("write", message, change, if_broken)


@contextlib.contextmanager
def operation(
    name: str,
    timeout: float | timedelta,
    *,
    is_local: bool = False,
    is_preparation: bool = False,
    unexpected: Callable[[Exception], DeepSpeedCleanError] | None = None,
) -> Iterator[Operation]:
    """Run a public call. No rank waits for one that has raised inside this block.

    Args:
        name: The call, as a user would name it.
        timeout: How long to wait at any one point.
        is_local: The call never needs another rank, so none is told if it fails.
        is_preparation: It counts as the next call of that name, unless it raises.
        unexpected: Words an error that is not one of ours, if it comes before anything has changed.
    """
    marked = contextlib.nullcontext() if is_local else calls.collective(name, is_preparation=is_preparation)
    # Tensors that are made in inference mode could never be trained.
    with marked, torch.inference_mode(False), torch.no_grad():
        current = Operation(name, seconds_in(timeout))
        try:
            yield current
            if current.needs_last_round:
                current.agreement.agree("finish")
        except BaseException as error:
            explained = error if current.has_changed else _explain(error, unexpected)
            current.agreement.report(f"finish {name}", explained)
            if explained is error:
                raise
            raise explained from error


def _explain(error: BaseException, unexpected: Callable[[Exception], DeepSpeedCleanError] | None) -> BaseException:
    """Return what to raise for an error that came before anything had changed."""
    if isinstance(error, OptionError | DoesNotFitError | SaveError) and _UNCHANGED not in str(error):
        error.args = (f"{error} {_UNCHANGED}",)
    if isinstance(error, DeepSpeedCleanError | Warning) or not isinstance(error, Exception):
        return error
    if unexpected is not None:
        return unexpected(error)
    if isinstance(error, torch.cuda.OutOfMemoryError):
        traceback.clear_frames(error.__traceback__)  # Their locals hold the memory that the call had taken so far.
        return DoesNotFitError(f"The device is full. {_UNCHANGED} Call it again later. {error}")
    return error


def check_flags(**flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise OptionError(f"{name} must be True or False, not {value!r}.")
