"""Phase two: bring the weights to rest on the parameters, so that nothing of the engine is needed to recover them.

The engine still works after this phase.
"""

import functools

from .._compat import accelerator, blocks, distributed, features, modules, nvme, parameters, partitions, quantized
from ..distributed import collectives, log, streams
from ..shards import edits, masters, pending, zero3
from .preflight import Plan
from .target import Target


def secure(target: Target, plan: Plan) -> None:
    """Needs the ranks of the plan's agreement."""
    _close_blocks(target, plan)
    _finish_checkpoints(target, plan.agreement.timeout)
    _secure_locally(target, plan)
    plan.agreement.agree("secure the weights")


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
    collectives.broadcast(list(messages.values()), plan.agreement.timeout)
    _mark_transposed(target)

    def close() -> None:
        for param in inside:
            if param in messages and partitions.is_gathered(param):
                param.data = messages[param][0]
            # Write mode keeps edits, but a read-only block promises to drop them.
            zero3.repartition(param, write=plan.editors[id(param)] is not None)
        for block in plan.blocks:
            blocks.withdraw(block, set(map(id, inside)))

    try:
        close()
    finally:  # If only some ranks got here, the others' exits would broadcast alone.
        close()


def _finish_checkpoints(target: Target, timeout: float) -> None:
    for engine in filter(features.has_pending_checkpoint, [facts.engine.raw for facts in target.engines]):
        log("waiting for a pending checkpoint")
        task = streams.task(functools.partial(features.finish_checkpoint, engine))
        task.result_within(timeout, f"The pending checkpoint was not finished on every rank within {timeout:g} s.")


def _secure_locally(target: Target, plan: Plan) -> None:
    if not plan.is_stuck:
        for facts in target.engines:
            features.finish_updates(facts.engine.raw)
        _finish_prefetches(target, plan)
    nvme.finish_transfers(target.params)
    nvme.free_buffers_when_unused(target.params)
    _mark_transposed(target)
    edits.write_back(() if plan.is_stuck else target.partitioned)
    for param in target.partitioned:
        # On a blocked GPU, a copy that DeepSpeed counts as gathered may not have arrived.
        is_exact = partitions.is_gathered(param) and zero3.gathers_exactly(param) and not plan.is_stuck
        zero3.repartition(param, write=is_exact)
        quantized.undo_repacking(param)
    trained = {id(param) for facts in target.engines for param in facts.trained}
    for param in target.params:
        if accelerator.is_natively_pinned(weights := partitions.stored(param)):
            weights.data = weights.data.clone()
        if id(param) in trained or pending.is_marked(param) or parameters.views_a_flat_buffer(param):
            master = plan.masters.get(param)
            pending.mark(param, master and masters.owned(master))
    plan.masters.clear()


def _finish_prefetches(target: Target, plan: Plan) -> None:
    log("waiting for prefetches")
    registries = partitions.prefetch_registries([*target.modules, *target.shared_modules])
    for param in filter(partitions.is_in_flight, target.partitioned):
        # With gloo the wait blocks, and only an agreement shows that the other ranks started this gather too.
        shards = zero3.shard_of(param)
        is_on_gpu = distributed.is_alive(shards.group) and not distributed.is_gloo(shards.group)
        if shards.ranks == 1 or is_on_gpu or not (plan.agreement.is_alone or plan.private):
            partitions.finish_prefetch(param, registries)


def _mark_transposed(target: Target) -> None:
    if getattr(modules.offload_behind(target.model), "zenflow", False):
        for param in target.partitioned:
            partitions.mark_transposed(param)
