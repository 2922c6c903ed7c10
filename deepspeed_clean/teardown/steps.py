"""Phase three: the steps that take an engine apart. Each can be repeated, and none depends on another rank."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from .._compat import (
    census,
    coordinator,
    engines,
    features,
    group_caches,
    module_stack,
    modules,
    nvme,
    parallel,
    parameters,
    partitions,
    process,
    sharing,
    workers,
)
from ..ranks import groups
from . import guards, pending, tombstone
from .preflight import Plan
from .target import Target


def stop_engines(target: Target) -> None:
    for facts in target.engines:
        if facts.stand_in is not None:
            engines.stop_threads(facts.parts.get("engine.optimizer"))
            features.close_monitors(facts.stand_in)
            features.restore_methods(facts.stand_in, facts.model)
            engines.stock_destroy(facts.stand_in, target.others)
            facts.stand_in = None


def stop_workers(target: Target) -> None:
    last = not any(map(workers.of, target.others))
    for facts in target.engines:
        while facts.workers:
            workers.stop(facts.workers[-1], last=last)
            facts.workers.pop()


def remove_hooks(target: Target) -> None:
    for facts in target.engines:
        for handle in facts.handles:
            handle.remove()
        module_stack.remove_root(engines.offload_of(facts.engine))
    part_ids = target.part_ids
    for module in target.modules:
        modules.remove_engine_hooks(module, part_ids)
    for module in target.shared_modules:
        modules.remove_unhandled_hooks(module, part_ids)


def clean_modules(target: Target) -> None:
    leaves = {id(module) for facts in target.engines for module in facts.leaves}
    settings = {module: kept for facts in target.engines for module, kept in facts.user_settings.items()}
    zero3 = any(facts.stage == 3 for facts in target.engines)
    for module in target.modules:
        modules.strip(module, zero3=zero3, leaf=id(module) in leaves, keep=settings.get(module, {}))


def track_groups(target: Target) -> None:
    """While the parameters and DeepSpeed's globals still say which they are."""
    groups.track(group_caches.made_for(target.modules, [facts.layout["mpu"] for facts in target.engines]))


def clean_parameters(target: Target, *, keep_gradients: bool) -> None:
    optional = {name for facts in target.engines for name in facts.optional_names}
    users = {param: kept for facts in target.engines for param, kept in facts.user_attributes.items()}
    for param in target.params:
        if param in users:
            parameters.keep_for_user(param, users[param])
        if not keep_gradients:
            param.grad = None
        parameters.strip_engine(param, optional)


def leave_shared_layers(target: Target) -> None:
    """Cut what leads from another engine's layers back to this one."""
    if not target.shared_params:
        return
    gone = target.part_ids
    trained_by_others = {id(param) for other in target.others for param in engines.trained_parameters(other)}
    for param in target.shared_params:
        if id(param) not in trained_by_others and parameters.views_a_flat_buffer(param):
            param.data = param.data.clone()
            parameters.strip_flat_optimizer(param)
    for other in target.others:
        sharing.relink(other, target.shared_params, gone)
        if (offload := engines.offload_of(other)) is not None:
            modules.hand_over(offload.module, offload, lambda found: id(found) in gone)


def empty_engines(target: Target) -> None:
    for part in target.parts.values():
        tombstone.bury(part)


def guard_shards(target: Target) -> None:
    for module in target.modules:
        if not guards.is_discarded(module):
            guards.update_sharded(module)


def remove_swap_files(target: Target, files: Sequence[tuple[Callable[[], Any], Path]]) -> None:
    """Remove the optimizer's files, and those of the parameters that no longer keep their shards in one."""

    def is_on_disk(param: nn.Parameter | None) -> bool:
        return param is not None and partitions.is_partitioned(param) and nvme.is_on_disk(param)

    unused = [path for reference, path in files if not is_on_disk(reference())]
    if not target.shared_params:  # An engine on the same parameters has files of the same names.
        unused += [path for facts in target.engines for path in facts.swap_files]
    for path in unused:
        path.unlink(missing_ok=True)


def release_groups(target: Target, plan: Plan) -> None:
    group_caches.forget_destroyed()
    for facts in target.engines:
        parallel.forget_layout(facts.layout, target.others)
    if any(map(pending.master_of, target.params)):  # Another try at gathering them will need the groups.
        return
    for module in target.modules:
        parallel.disconnect(module, has_weights=not guards.is_discarded(module))
    if not _has_zero3_neighbour(target):
        parallel.forget_hpz_group_if_unused()
    if not plan.is_stuck and not groups.destroy_unused(plan.meeting.timeout, cached_too=True):
        plan.notes.append("Process groups stay until the next teardown, because not every rank came to destroy them.")


def _has_zero3_neighbour(target: Target) -> bool:
    return any(engines.offload_of(other) is not None for other in target.others)


def restore_process(target: Target) -> None:
    """Process-wide state goes with the last engine that uses it."""
    module_stack.remove(target.modules)
    process.forget_debug_names()
    coordinator.clear_shared_cache()
    if target.engines and not target.others:
        process.free_checkpointing_buffers()
        parallel.clear_expert_samplers()
    if process.is_inside_zero_init():
        return
    process.clean_torch_classes()
    if _has_zero3_neighbour(target):
        return
    process.free_gather_buffers()
    # With patch() on, the next engine that needs ZeRO-3's F.linear gets it back.
    if process.is_linear_replaced() and (census.REGISTER.is_kept or not process.has_waiting_shards()):
        process.restore_linear()


AFTER_INTERRUPT = (remove_hooks, clean_modules, guard_shards)
