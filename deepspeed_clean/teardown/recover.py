"""Making parameters whole from their shards or master weights."""

from collections.abc import Iterable

import torch
from torch import nn

from .._compat import accelerator, parameters, partitions
from .._compat.accelerator import HOST
from .._compat.spread import Spread
from ..errors import DoesNotFitError, RankError
from ..meeting import RankFailedError
from ..memory import caches, packing, paging, room
from ..reports import format_bytes
from . import fit, pending, progress
from .collectives import Gatherer
from .preflight import Plan
from .target import Target

_ELEMENTS_AT_ONCE = 2**20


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


def make_whole(target: Target, plan: Plan) -> None:
    """Needs the ranks of the plan's meeting. No rank drops a shard until every rank has what it keeps."""
    sources = sources_of(target.params)
    remote = {param: source for param, source in sources.items() if source.ranks > 1}
    wholes: dict[nn.Parameter, torch.Tensor] = {}
    gatherers: list[Gatherer] = []

    def prepare() -> None:
        update_masters(sources)
        if plan.destination is not None:
            _check_room(target, sources, plan.destination, plan.master)
            packing.prepare((s.shape.numel() * s.dtype.itemsize for s in remote.values()), plan.destination)
            for param, source in sources.items():
                if param in remote:
                    wholes[param] = param.data.new_empty(source.shape, dtype=source.dtype, device=plan.destination)
                else:  # It is all here; a view will do until the weights are moved.
                    wholes[param] = source.own_elements().view(source.shape)
        if remote:
            gatherers.append(Gatherer(list(remote.values()), plan.meeting.timeout))

    def gather() -> None:
        total = sum(source.shape.numel() * source.dtype.itemsize for source in remote.values())
        with progress.bar("Gathering weights", total, plan.meeting.rank) as bar:
            targets: Iterable[torch.Tensor | None] = map(wholes.get, remote)
            if plan.destination == HOST:
                targets = paging.paged_in(wholes[param] for param in remote)
            for whole, source in zip(targets, remote.values(), strict=True):
                gatherers[0].gather(source, whole, bar.update)
        accelerator.synchronize()

    plan.meeting.together("make room for the weights", prepare)
    plan.meeting.attempt("gather the weights", gather)
    adopt = plan.destination is not None
    try:
        plan.meeting.confirm("gather the weights")
    except RankFailedError:
        adopt = False  # That rank needs the shards for another try.
        raise
    except RankError:
        if not adopt:  # The rank that keeps the weights may not have them.
            raise
    finally:
        # Unless told otherwise, assume that the others are dropping their shards: this copy may be the only one.
        if adopt:
            _adopt_all(wholes)


def _check_room(target: Target, sources: dict[nn.Parameter, Spread], destination: torch.device, master: bool) -> None:
    """The first check counted on the engine's memory, which something may have kept alive."""
    if destination != HOST:
        accelerator.empty_cache()
        return
    needed = fit.needed_bytes([*target.params, *target.buffers], sources, HOST, master)
    if needed and needed > room.on_host():
        caches.empty_host_caches()
        if needed > (available := room.on_host()):
            raise DoesNotFitError(
                f"The weights need {format_bytes(needed)} of host memory, and {format_bytes(available)} is available."
            )


def _adopt_all(wholes: dict[nn.Parameter, torch.Tensor]) -> None:
    left = list(wholes)
    try:
        _adopt(left, wholes)
    finally:  # Gathered weights cannot be fetched again, so not even an interrupt may stop this half way.
        _adopt(left, wholes)


def _adopt(left: list[nn.Parameter], wholes: dict[nn.Parameter, torch.Tensor]) -> None:
    while left:
        param = left[-1]
        if partitions.is_partitioned(param):
            param.data = wholes[param].t() if partitions.is_transposed(param) else wholes[param]
        elif pending.master_of(param):
            param.data = wholes[param]
        pending.mark(param)
        parameters.strip_shard(param)
        left.pop()
