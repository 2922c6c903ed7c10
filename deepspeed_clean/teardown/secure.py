"""Phase two: bring the weights to rest on the parameters, so that nothing of the engine is needed to recover them.

The engine still works after this phase.
"""

import dataclasses

from .._compat import accelerator, blocks, features, modules, nvme, parameters, partitions
from .._compat.accelerator import HOST
from .._compat.spread import Spread
from . import collectives, pending
from .preflight import Plan
from .target import Target


def secure(target: Target, plan: Plan) -> None:
    """Needs the ranks of the plan's meeting."""
    for param in target.partitioned:
        editor, group = plan.editors.get(id(param)), partitions.group_of(param)
        if editor is not None and group is not None and group.size() > 1 and partitions.is_gathered(param):
            collectives.broadcast(param.data, editor, group, plan.meeting.timeout)
    for facts in target.engines:
        features.finish_checkpoint(facts.engine)
    plan.meeting.together("secure the weights", lambda: _secure_locally(target, plan))


def _secure_locally(target: Target, plan: Plan) -> None:
    for facts in target.engines:
        features.finish_updates(facts.engine)
    _finish_prefetches(target, plan)
    nvme.finish_transfers(target.params)
    nvme.free_buffers_when_unused(target.params)
    _mark_transposed(target)
    accelerator.synchronize()
    _repartition(target, plan)
    trained = {id(param) for facts in target.engines for param in facts.trained}
    for param in target.params:
        weights = partitions.shard(param) if partitions.is_partitioned(param) else param
        if accelerator.is_natively_pinned(weights):
            weights.data = weights.data.clone()
        if id(param) in trained or pending.is_marked(param) or parameters.views_a_flat_buffer(param):
            master = plan.masters.get(param)
            pending.mark(param, master and _owned(master))
    plan.masters.clear()


def _finish_prefetches(target: Target, plan: Plan) -> None:
    registries = partitions.prefetch_registries([*target.modules, *target.shared_modules])
    for param in filter(partitions.is_in_flight, target.partitioned):
        # On a CPU the wait blocks, and only a meeting shows that the other ranks started this gather too.
        alone = partitions.spread(param).ranks == 1
        if alone or len(plan.meeting.ranks) > 1 or accelerator.device() != HOST:
            partitions.finish_prefetch(param, registries)


def _mark_transposed(target: Target) -> None:
    if getattr(modules.offload_behind(target.model), "zenflow", False):
        for param in target.partitioned:
            partitions.mark_transposed(param)


def _repartition(target: Target, plan: Plan) -> None:
    """Release gathered parameters one by one. Write mode keeps edits, but a read-only block promises to drop them."""
    partitioned = target.partitioned
    for param in partitioned:
        if id(param) in plan.editors:
            write = plan.editors[id(param)] is not None
        else:
            write = partitions.is_gathered(param) and partitions.gathers_exactly(param)
        partitions.repartition(param, write=write and partitions.has_its_shape(param))
    for block in plan.blocks:
        blocks.withdraw(block, set(map(id, partitioned)))


def _owned(master: Spread) -> Spread:
    """The same weights, in memory that outlives the optimizer."""
    values = master.read()
    values = values.clone() if accelerator.is_natively_pinned(values) else values
    return dataclasses.replace(master, read=values.detach, device=values.device)
