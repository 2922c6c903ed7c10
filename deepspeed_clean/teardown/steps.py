"""Phase three: the steps that take an engine apart. Each can be repeated."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .. import heap
from .._compat import (
    accelerator,
    anatomy,
    coordinator,
    features,
    fp8,
    group_caches,
    module_stack,
    modules,
    nvme,
    parallel,
    parameters,
    process,
    pytorch,
    sharing,
)
from ..engines import registry, tombstone
from ..memory import caches, packing
from ..ranks import groups
from ..reports import format_bytes
from ..weights import guards, location
from . import placement, workers
from .accounting import Accounting
from .preflight import Plan
from .target import Target


def stop_engines(target: Target) -> None:
    for facts in target.engines:
        if facts.copy is not None:
            anatomy.stop_threads(facts.parts.get("engine.optimizer"))
            features.close_monitors(facts.copy)
            features.restore_methods(facts.copy, facts.model)
            anatomy.stock_destroy(facts.copy, target.others, was_built=facts.was_built)
            facts.copy = None


def stop_workers(target: Target) -> None:
    last = not any(map(features.workers_of, target.others))
    for facts in target.engines:
        while facts.workers:
            workers.stop(facts.workers[-1], last=last)
            facts.workers.pop()


def remove_hooks(target: Target) -> None:
    for facts in target.engines:
        for handle in facts.handles:
            handle.remove()
        module_stack.remove_root(anatomy.offload_of(facts.engine))
    part_ids = target.part_ids
    for module in target.modules:
        pytorch.remove_module_hooks(module, lambda hook: modules.is_engine_hook(hook, part_ids))
    for module in target.shared_modules:
        pytorch.remove_module_hooks(module, lambda hook: modules.refers_to(hook, part_ids))


def clean_modules(target: Target) -> None:
    leaves = {id(module) for facts in target.engines for module in facts.leaves}
    settings = {module: kept for facts in target.engines for module, kept in facts.user_settings.items()}
    zero3 = any(facts.stage == 3 for facts in target.engines)
    is_remembered = all(facts.remembers_user_settings for facts in target.engines)
    for module in target.modules:
        keep = settings.get(module, {}) if is_remembered else modules.users_external_parameters(module)
        modules.strip(module, zero3=zero3, leaf=id(module) in leaves, keep=keep)
        if any(facts.uses_subchannel for facts in target.engines):
            fp8.undo_subchannel(module)


def track_groups(target: Target) -> None:
    """While the parameters and DeepSpeed's globals still say which they are."""
    groups.track(group_caches.made_for(target.modules, [facts.layout["mpu"] for facts in target.engines]))


def clean_parameters(target: Target, *, keep_gradients: bool) -> None:
    for facts in target.engines:
        fp8.view_flat_buffers(anatomy.wrapper_of(facts.engine), target.params)
    optional = {name for facts in target.engines for name in facts.optional_names}
    users = {param: kept for facts in target.engines for param, kept in facts.user_attributes.items()}
    for param in target.params:
        if param in users:
            parameters.keep_for_user(param, users[param])
        if not keep_gradients:
            param.grad = None
        parameters.strip_engine(param, optional)
    wrappers = list(filter(fp8.is_wrapper, target.params))
    target.replace({wrapper: fp8.unwrap(wrapper) for wrapper in wrappers})
    for wrapper in wrappers:  # At stage 0 autograd keeps them alive.
        location.unmark(wrapper)
        fp8.assign(wrapper, fp8.values_of(wrapper).new_empty(0))


def leave_shared_layers(target: Target) -> None:
    """Cut what leads from another engine's layers back to this one."""
    if not target.shared_params:
        return
    gone = target.part_ids
    trained_by_others = {id(param) for other in target.others for param in anatomy.trained_parameters(other)}
    for param in target.shared_params:
        if id(param) not in trained_by_others and parameters.views_a_flat_buffer(param):
            param.data = param.data.clone()
            parameters.strip_flat_optimizer(param)
    for other in target.others:
        sharing.relink(other, target.shared_params, gone)
        if (offload := anatomy.offload_of(other)) is not None:
            modules.hand_over(offload.module, offload, lambda found: id(found) in gone)


def empty_engines(target: Target) -> None:
    for part in target.parts.values():
        tombstone.empty(part)


def guard_shards(target: Target) -> None:
    for module in target.modules:
        if not guards.is_discarded(module):
            guards.update_sharded(module)


def remove_swap_files(target: Target, files: Sequence[tuple[Callable[[], Any], Path]]) -> None:
    """Remove the optimizer's files, and those of the parameters that no longer keep their shards in one."""
    unused = [path for reference, path in files if (param := reference()) is None or not nvme.is_on_disk(param)]
    if not target.shared_params:  # An engine on the same parameters has files of the same names.
        unused += [path for facts in target.engines for path in facts.swap_files]
    for path in unused:
        path.unlink(missing_ok=True)


def release_groups(target: Target, plan: Plan) -> None:
    group_caches.forget_destroyed()
    for facts in target.engines:
        parallel.forget_layout(facts.layout, target.others)
    if any(map(location.master_of, target.params)):  # Another try at gathering them will need the groups.
        return
    for module in target.modules:
        parallel.disconnect(module, has_weights=not guards.is_discarded(module))
    if not _has_zero3_neighbour(target) and not heap.without_garbage(parallel.has_hpz_shards):
        group_caches.forget_hpz_group()  # Every later ZeRO-3 engine would use it, whether it asked for hpZ or not.
    if not plan.is_stuck and not groups.destroy_unused(target.others, plan.agreement.timeout, cached_too=True):
        plan.notes.append("Process groups stay until the next teardown, because not every rank came to destroy them.")


def _has_zero3_neighbour(target: Target) -> bool:
    return any(anatomy.offload_of(other) is not None for other in target.others)


def restore_process(target: Target) -> None:
    """Process-wide state goes with the last engine that uses it."""
    module_stack.remove(target.modules)
    process.forget_debug_names()
    coordinator.clear_shared_cache()
    if target.engines and not target.others:
        process.free_training_buffers()
    if process.is_inside_zero_init():
        return
    process.clean_torch_classes()
    if _has_zero3_neighbour(target):
        return
    process.free_gather_buffers()
    is_patched = registry.ENGINES.is_kept  # Then the next engine that needs ZeRO-3's F.linear gets it back.
    if process.is_linear_replaced() and (is_patched or not heap.without_garbage(process.has_waiting_shards)):
        process.restore_linear()


def return_device_memory(target: Target, plan: Plan, ceiling: int) -> None:
    if not plan.is_stuck:
        caches.empty_device_cache()
        packing.close_gaps(placement.kept(target), accelerator.device(), ceiling)


def return_host_memory(plan: Plan, accounting: Accounting) -> None:
    if not plan.is_stuck:
        caches.empty_pinned_cache(plan.agreement.timeout)
    if caches.keeps_pinned_memory() and (nbytes := accounting.freed_pinned()):
        plan.notes.append(
            f"At least {format_bytes(nbytes)} of pinned memory stays in PyTorch's cache, where the next engine can "
            "use it. PyTorch 2.5 or later can return it."
        )
    caches.trim_heap()


AFTER_INTERRUPT = (remove_hooks, clean_modules, guard_shards)
