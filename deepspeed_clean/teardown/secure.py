"""Phase two: bring the weights to rest on the parameters, so that nothing of the engine is needed to recover them.

The engine still works after this phase.
"""

import dataclasses
import functools

from torch import nn

from .._compat import accelerator, blocks, distributed, features, modules, nvme, parameters, partitions
from .._compat.spread import Spread
from ..errors import RankError
from ..ranks import collectives, streams
from . import pending
from .preflight import Plan
from .target import Target


def secure(target: Target, plan: Plan) -> None:
    """Needs the ranks of the plan's meeting."""
    _close_blocks(target, plan)
    _finish_checkpoints(target, plan.meeting.timeout)
    _secure_locally(target, plan)
    plan.meeting.agree("secure the weights")


def _close_blocks(target: Target, plan: Plan) -> None:
    """Do what the exit of each open `GatheredParameters` would, and take its parameters from it."""
    inside = [param for param in target.partitioned if id(param) in plan.editors]
    if not inside:
        return
    messages = {}
    for param in filter(partitions.is_gathered, inside):
        editor, group = plan.editors[id(param)], partitions.group_of(param)
        if editor is not None and group is not None and group.size() > 1:
            messages[param] = (param.data.contiguous(), editor, group)
    collectives.broadcast(list(messages.values()), plan.meeting.timeout)
    _mark_transposed(target)

    def close() -> None:
        for param in inside:
            if param in messages and partitions.is_gathered(param):
                param.data = messages[param][0]
            _repartition(param, write=plan.editors[id(param)] is not None)
        for block in plan.blocks:
            blocks.withdraw(block, set(map(id, inside)))

    try:
        close()
    finally:  # If only some ranks got here, the others' exits would broadcast alone.
        close()


def _finish_checkpoints(target: Target, timeout: float) -> None:
    for engine in [facts.engine for facts in target.engines if features.has_pending_checkpoint(facts.engine)]:
        task = streams.task(functools.partial(features.finish_checkpoint, engine))
        if not task.wait(timeout):
            raise RankError(f"The pending checkpoint was not finished on every rank within {timeout:g} s.")
        task.result()


def _secure_locally(target: Target, plan: Plan) -> None:
    if not plan.is_stuck:
        for facts in target.engines:
            features.finish_updates(facts.engine)
        _finish_prefetches(target, plan)
    nvme.finish_transfers(target.params)
    nvme.free_buffers_when_unused(target.params)
    _mark_transposed(target)
    for param in target.partitioned:
        # On a blocked GPU, a copy that DeepSpeed counts as gathered may not have arrived.
        _repartition(
            param, write=partitions.is_gathered(param) and partitions.gathers_exactly(param) and not plan.is_stuck
        )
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
        # With gloo the wait blocks, and only a meeting shows that the other ranks started this gather too.
        shards = partitions.spread(param)
        is_on_gpu = distributed.is_alive(shards.group) and not distributed.is_gloo(shards.group)
        if shards.ranks == 1 or is_on_gpu or not (plan.meeting.is_alone or plan.private):
            partitions.finish_prefetch(param, registries)


def _mark_transposed(target: Target) -> None:
    if getattr(modules.offload_behind(target.model), "zenflow", False):
        for param in target.partitioned:
            partitions.mark_transposed(param)


def _repartition(param: nn.Parameter, *, write: bool) -> None:
    """Release a gathered parameter. Write mode keeps edits, but a read-only block promises to drop them."""
    partitions.repartition(param, write=write and partitions.has_its_shape(param))


def _owned(master: Spread) -> Spread:
    """The same weights, in memory that outlives the optimizer."""
    values = master.read()
    values = values.clone() if accelerator.is_natively_pinned(values) else values
    return dataclasses.replace(master, read=values.detach, device=values.device)
