"""Making parameters whole from their shards or master weights."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import nn

from .._compat import HOST, accelerator, parameters, partitions
from ..distributed import GRACE
from ..distributed.agreement import RankAgreement, Round, StoreLostError
from ..errors import DoesNotFitError, RankError
from ..memory import available, caches, capacity
from ..shards import guards, masters, pending
from ..shards.gather import Wholes, gather
from . import accounting
from .options import Options
from .preflight import Plan
from .target import Target

_GATHERED = "_deepspeed_clean_gathered"


@dataclass
class _FinishedGather:
    """A complete gather. It waits on the model until it is known whether every rank's was complete.

    If so, the others are dropping their shards, and this copy may be the only one. If not, they need this rank's.
    """

    wholes: Wholes
    keeps_model: bool
    agreement: RankAgreement
    earlier: Round | None  # The round before the one that decides.


def make_whole(target: Target, plan: Plan, for_others: Collection[nn.Parameter], ceiling: int) -> None:
    """Needs the ranks of the plan's agreement. No rank drops a shard until every rank has what it keeps.

    A rank that does not keep the model takes only `for_others`, which another model holds.
    """
    agreement, destination = plan.agreement, plan.destination or HOST
    sources = pending.sources_of(target.params)
    kept, buffers = (for_others, []) if plan.destination is None else (target.params, target.buffers)
    masters.take_edits(sources)
    needed = accounting.for_whole_weights(target, [*kept, *buffers], sources, destination, plan.master)
    demand = _make_room(needed, plan)
    if agreement.is_alone:
        _check_room(capacity.shortfall([demand]))

    def agree() -> None:  # The rank that measured last saw what all the others had freed.
        _check_room(agreement.agree("make room", demand, lambda each: capacity.shortfall(each.values(), max)))

    room = _spare_on_gpu(needed, plan, ceiling)
    wholes = gather(sources, kept, destination, agreement, private=plan.private, agree=agree, room=room)
    vars(target.model)[_GATHERED] = _FinishedGather(wholes, plan.destination is not None, agreement, agreement.latest)
    try:
        agreement.agree("gather the weights")
    except StoreLostError:  # No second try is possible.
        if plan.destination is None:
            raise
    finally:
        _conclude(target.model, GRACE / 2)


def _make_room(needed: accounting.Sizes, plan: Plan) -> capacity.Demand:
    """Return cached memory, and measure again.

    The first check counted on the engine's memory. It may be in a cache now, or something may keep it alive.
    """
    if any(device != HOST for device in needed):
        accelerator.empty_cache()
    if needed[HOST] and not plan.is_stuck:
        caches.empty_pinned_cache(plan.agreement.timeout)
    # Otherwise malloc's free pages are better used as they are.
    if needed[HOST] and needed[HOST] * len(plan.agreement.ranks) > min(available.host_limits().values()):
        caches.trim_heap()
    return capacity.demand(needed, others="nothing")


def _spare_on_gpu(needed: accounting.Sizes, plan: Plan, ceiling: int) -> int:
    """Needs the ranks of the plan's agreement. What each can take beside the weights, and stay under the ceiling."""
    if not accelerator.is_cuda() or plan.private or plan.agreement.is_alone:
        return 0
    gpu = accelerator.device()
    spare = min(ceiling - torch.cuda.memory_allocated(), available.on_device(gpu)) - needed[gpu]
    return int(plan.agreement.agree("size the messages", max(spare // 2, 0), lambda each: min(each.values())))


def _check_room(shortfall: str | None) -> None:
    if shortfall:
        raise DoesNotFitError(f"After the engine was freed, the weights need {shortfall}.")


def resume(target: Target, options: Options) -> None:
    """Settle a gather whose last round was cut short."""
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
    gathered: _FinishedGather = vars(model)[_GATHERED]
    last_round = gathered.agreement.latest
    if gathered.agreement.is_alone:
        is_complete: bool | None = True
    elif last_round is None or last_round is gathered.earlier:
        is_complete = False
    elif (is_complete := last_round.took_place(seconds)) is None:
        if not last_round.is_store_lost:
            return False
        is_complete = gathered.keeps_model
    if is_complete:
        adopt({p: whole for p, whole in gathered.wholes.items() if not (is_late and _was_changed(p, whole))})
        if not gathered.keeps_model:
            guards.forbid_discarded(model)
    del vars(model)[_GATHERED]
    return True


def _was_changed(param: nn.Parameter, whole: torch.Tensor) -> bool:
    """Return whether a parameter that was whole already no longer matches its gathered master."""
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
