"""Making parameters whole from their shards or master weights."""

import contextlib
from collections.abc import Collection, Generator, Iterable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

from .._compat import accelerator, parameters, partitions
from .._compat.accelerator import HOST
from .._compat.spread import Spread
from ..errors import DoesNotFitError, RankError
from ..memory import caches, packing, paging, room
from ..ranks.collectives import StoppedError
from ..ranks.deadlines import GRACE
from ..ranks.gather import Gather
from ..ranks.meeting import Ballot, Meeting, StoreLostError
from . import fit, guards, pending, progress
from .options import Options
from .preflight import Plan
from .target import Target

Wholes = dict[nn.Parameter, torch.Tensor]

_GATHERED = "_deepspeed_clean_gathered"
_ELEMENTS_AT_ONCE = 2**20


@dataclass
class _Gathered:
    """A complete gather. It waits on the model until it is known whether every rank's was complete.

    If so, the others are dropping their shards, and this copy may be the only one. If not, they need this rank's.
    """

    wholes: Wholes
    keeps_model: bool
    meeting: Meeting
    earlier: Ballot | None  # The meeting before the one that decides.


def sources_of(params: Iterable[nn.Parameter]) -> dict[nn.Parameter, Spread]:
    found = {
        param: pending.master_of(param) or (partitions.spread(param) if partitions.is_partitioned(param) else None)
        for param in params
    }
    return {param: source for param, source in found.items() if source is not None}


def update_masters(params: Iterable[nn.Parameter]) -> None:
    """Where a master weight does not round to the model's weight, take the model's.

    DeepSpeed copies masters to the model, never back. So an edit since the last step, or a later engine's
    training, exists only in 16 bits, and handing back the master would undo it.
    """
    for param in params:
        if (master := pending.master_of(param)) is None:
            continue
        if partitions.is_partitioned(param):
            current = partitions.spread(param).own_elements()
        else:
            current = master.own_part_of(param.data)
        pairs = zip(master.own_elements().split(_ELEMENTS_AT_ONCE), current.split(_ELEMENTS_AT_ONCE), strict=True)
        for precise, rounded in pairs:
            rounded = rounded.to(precise.device)
            changed = precise.to(rounded.dtype) != rounded
            if changed.any():
                precise[changed] = rounded[changed].to(precise.dtype)


def make_whole(target: Target, plan: Plan, for_others: Collection[nn.Parameter]) -> None:
    """Needs the ranks of the plan's meeting. No rank drops a shard until every rank has what it keeps.

    A rank that does not keep the model takes only `for_others`, which another model holds.
    """
    meeting, destination = plan.meeting, plan.destination or HOST
    sources = sources_of(target.params)
    kept, buffers = (for_others, []) if plan.destination is None else (target.params, target.buffers)
    update_masters(sources)
    demand = _make_room(fit.for_whole_weights(target, [*kept, *buffers], sources, destination, plan.master), plan)
    if meeting.is_alone:
        _check_room(fit.shortage([demand]))
    wholes = _allocate({param: sources[param] for param in kept if param in sources}, destination)
    by_group: dict[dist.ProcessGroup, list[nn.Parameter]] = {}
    for param, source in sources.items():
        if source.group is not None and source.ranks > 1:
            by_group.setdefault(source.group, []).append(param)
    gathers = [
        Gather(group, [sources[param] for param in params], meeting.timeout, plan.private)
        for group, params in by_group.items()
    ]
    with _in_step(gathers, meeting):
        # The rank that measured last saw what all the others had freed.
        _check_room(meeting.agree("make room for the weights", demand, lambda each: fit.shortage(each.values(), max)))
        total = sum(sources[param].nbytes for params in by_group.values() for param in params)
        with progress.bar("Gathering weights", total, meeting.rank) as bar:
            for gather, params in zip(gathers, by_group.values(), strict=True):
                gather.series.connect(meeting.call or "")
                with contextlib.closing(_targets(params, wholes, plan.destination)) as targets:
                    gather.run(targets, bar.update)

    vars(target.model)[_GATHERED] = _Gathered(wholes, plan.destination is not None, meeting, meeting.latest)
    try:
        meeting.agree("gather the weights")
    except StoreLostError:  # No second try is possible.
        if plan.destination is None:
            raise
    finally:
        _conclude(target.model, GRACE / 2)


def _make_room(needed: fit.Sizes, plan: Plan) -> fit.Demand:
    """The first check counted on the engine's memory. It may be in a cache now, or something may keep it alive."""
    if needed["device"]:
        accelerator.empty_cache()
    if needed["host"] and not plan.is_stuck:
        caches.empty_pinned_cache()
    # Otherwise malloc's free pages are better used as they are.
    if needed["host"] and needed["host"] * len(plan.meeting.ranks) > min(room.host_limits().values()):
        caches.trim_heap()
    return fit.demand(needed)


def _check_room(shortage: str | None) -> None:
    if shortage:
        raise DoesNotFitError(f"After the engine was freed, {shortage}.")


def _allocate(sources: dict[nn.Parameter, Spread], device: torch.device) -> Wholes:
    packing.prepare((source.nbytes for source in sources.values() if source.ranks > 1), device)
    return {
        # What is all here can stay a view until the weights are moved.
        param: source.own_elements().view(source.shape)
        if source.ranks == 1
        else param.data.new_empty(source.shape, dtype=source.dtype, device=device)
        for param, source in sources.items()
    }


def _targets(
    params: list[nn.Parameter], wholes: Wholes, destination: torch.device | None
) -> Generator[torch.Tensor | None, None, None]:
    yield from paging.paged_in(map(wholes.__getitem__, params)) if destination == HOST else map(wholes.get, params)


@contextlib.contextmanager
def _in_step(gathers: list[Gather], meeting: Meeting) -> Iterator[None]:
    """If this block raises once its first meeting has taken place, the other ranks' gathers stop too."""
    earlier = meeting.latest
    try:
        yield
    except BaseException as error:
        has_met = meeting.latest not in (None, earlier) and meeting.latest and meeting.latest.took_place(GRACE / 2)
        for gather in gathers if has_met and not isinstance(error, DoesNotFitError) else ():
            gather.series.abandon()
        if isinstance(error, StoppedError):
            meeting.raise_failure(str(error))
        raise


def resume(target: Target, options: Options) -> None:
    """Settle a gather whose last meeting was cut short."""
    for module in [module for module in target.modules if _GATHERED in vars(module)]:
        if target.has_whole_engine or options.weights == "discard":
            del vars(module)[_GATHERED]
        elif options.weights == "sharded":
            _conclude(module, 0, is_late=True)
        elif not _conclude(module, options.timeout, is_late=True):
            raise RankError(
                "The rendezvous store has not yet said how the last gather ended. Its host, usually rank 0, is "
                "frozen or cannot be reached. This rank keeps its shards; call again when the host is back."
            )


def _conclude(model: nn.Module, seconds: float, *, is_late: bool = False) -> bool:
    """Take or drop the gathered weights. False if that cannot be decided yet."""
    gathered: _Gathered = vars(model)[_GATHERED]
    ballot = gathered.meeting.latest
    if gathered.meeting.is_alone:
        is_complete: bool | None = True
    elif ballot is None or ballot is gathered.earlier:
        is_complete = False
    elif (is_complete := ballot.took_place(seconds)) is None:
        if not ballot.is_store_lost:
            return False
        is_complete = gathered.keeps_model
    if is_complete:
        adopt({p: whole for p, whole in gathered.wholes.items() if not (is_late and _was_changed(p, whole))})
        if not gathered.keeps_model:
            guards.forbid_discarded(model)
    del vars(model)[_GATHERED]
    return True


def _was_changed(param: nn.Parameter, whole: torch.Tensor) -> bool:
    """Whether a parameter that was whole already no longer matches its gathered master."""
    return not partitions.is_partitioned(param) and not torch.equal(whole.to(param.data), param.data)


def adopt(wholes: Wholes) -> None:
    left = list(wholes)
    try:
        _adopt(left, wholes)
    finally:  # A half-adopted parameter is neither whole nor sharded, so not even an interrupt may stop this.
        _adopt(left, wholes)


def _adopt(left: list[nn.Parameter], wholes: Wholes) -> None:
    while left:
        param = left[-1]
        if partitions.is_partitioned(param):
            param.data = wholes[param].t() if partitions.is_transposed(param) else wholes[param]
        elif pending.master_of(param):
            param.data = wholes[param]
        pending.mark(param)
        parameters.strip_shard(param)
        left.pop()
