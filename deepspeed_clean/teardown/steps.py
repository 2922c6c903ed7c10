"""Phase three: the steps that take an engine apart. Each can be repeated."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import nn

from .. import heap
from .._compat import (
    accelerator,
    anatomy,
    closures,
    coordinator,
    features,
    fp8,
    group_caches,
    links,
    module_stack,
    modules,
    nvme,
    parallel,
    parameters,
    partitions,
    process,
    pytorch,
)
from ..distributed import groups
from ..engine import registry, tombstone
from ..memory import caches
from ..reports import format_bytes
from ..shards import guards, pending
from . import packing, workers
from .accounting import Accounting
from .preflight import Plan
from .target import Target


def stop_engines(target: Target) -> None:
    for facts in target.engines:
        if facts.copy is not None:
            anatomy.stop_threads(facts.parts.get("engine.optimizer"))
            features.close_monitors(facts.copy.raw)
            features.restore_methods(facts.copy.raw, facts.engine.model)
            anatomy.stock_destroy(facts.copy.raw, target.raw_others, was_built=facts.was_built)
            facts.copy = None


def stop_workers(target: Target) -> None:
    last = not any(map(features.workers_of, target.raw_others))
    for facts in target.engines:
        while facts.workers:
            workers.stop(facts.workers[-1], last=last)
            facts.workers.pop()


def remove_hooks(target: Target) -> None:
    for facts in target.engines:
        for handle in facts.handles:
            handle.remove()
        module_stack.remove_root(facts.engine.offload)
    part_ids = target.part_ids
    for module in target.modules:
        pytorch.remove_module_hooks(module, lambda hook: modules.is_engine_hook(hook, part_ids))
    for module in target.shared_modules:
        pytorch.remove_module_hooks(module, lambda hook: modules.refers_to(hook, part_ids))


def clean_modules(target: Target) -> None:
    leaves = {id(module) for facts in target.engines for module in facts.leaves}
    settings = {module: kept for facts in target.engines for module, kept in (facts.user_settings or {}).items()}
    zero3 = any(facts.engine.stage == 3 for facts in target.engines)
    is_remembered = all(facts.user_settings is not None for facts in target.engines)
    for module in target.modules:
        keep = settings.get(module, {}) if is_remembered else modules.users_external_parameters(module)
        modules.strip(module, zero3=zero3, leaf=id(module) in leaves, keep=keep)
        if any(facts.uses_subchannel for facts in target.engines):
            fp8.undo_subchannel(module)


def track_groups(target: Target) -> None:
    """Note the model's process groups, while the parameters and DeepSpeed's globals still say which they are."""
    groups.track(group_caches.made_for(target.modules, [facts.layout["mpu"] for facts in target.engines]))


def clean_parameters(target: Target, *, keep_gradients: bool) -> None:
    for facts in target.engines:
        facts.engine.view_flat_buffers(target.params)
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
        pending.unmark(wrapper)
        fp8.assign(wrapper, fp8.values_of(wrapper).new_empty(0))


def leave_shared_layers(target: Target) -> None:
    """Cut what leads from another engine's layers back to this one."""
    if not target.shared_params:
        return
    gone = target.part_ids
    trained_by_others = {id(param) for other in target.others for param in other.mastered_params}
    for param in target.shared_params:
        if id(param) not in trained_by_others and parameters.views_a_flat_buffer(param):
            param.data = param.data.clone()
            parameters.strip_flat_optimizer(param)
    for other in target.others:
        links.relink(other.raw, target.shared_params, gone)
        if (offload := other.offload) is not None:
            modules.hand_over(offload.module, offload, lambda found: id(found) in gone)


def empty_engines(target: Target) -> None:
    for part in target.parts.values():
        tombstone.empty(part)


def guard_shards(target: Target) -> None:
    for module in target.modules:
        if not guards.is_discarded(module):
            guards.update_sharded(module)


def remove_swap_files(target: Target, files: Sequence[tuple[Callable[[], nn.Parameter | None], Path]]) -> None:
    """Remove the optimizer's files, and those of the parameters that no longer keep their shards in one."""
    unused = [path for reference, path in files if (param := reference()) is None or not nvme.is_on_disk(param)]
    if not target.shared_params:  # An engine on the same parameters has files of the same names.
        unused += [path for facts in target.engines for path in facts.swap_files]
    for path in unused:
        path.unlink(missing_ok=True)


def release_groups(target: Target, plan: Plan) -> None:
    group_caches.forget_destroyed()
    for facts in target.engines:
        parallel.forget_layout(facts.layout, target.raw_others)
    if any(map(pending.master_of, target.params)):  # Another try at gathering them will need the groups.
        return
    for module in target.modules:
        parallel.disconnect(module, has_weights=not guards.is_discarded(module))
    if not _has_zero3_neighbour(target) and not heap.without_garbage(parallel.has_hpz_shards):
        group_caches.forget_hpz_group()  # Every later ZeRO-3 engine would use it, whether it asked for hpZ or not.
    if not plan.is_stuck and not groups.destroy_unused(target.raw_others, plan.agreement.timeout, cached_too=True):
        plan.notes.append("Process groups stay until the next teardown, because not every rank came to destroy them.")


def _has_zero3_neighbour(target: Target) -> bool:
    return any(other.offload is not None for other in target.others)


def restore_process(target: Target) -> None:
    """Undo the process-wide state, each part with the last engine that uses it."""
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
        packing.close_gaps(target.weights(), accelerator.device(), ceiling)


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


def verify(target: Target, plan: Plan, expected: list[torch.Size]) -> None:
    if problem := next(_problems(target, plan, expected), None):
        raise RuntimeError(problem)


def _problems(target: Target, plan: Plan, expected: list[torch.Size]) -> Iterator[str]:
    yield from (f"{path} was not emptied" for path, part in target.parts.items() if not tombstone.is_emptied(part))
    gone = target.part_ids
    for module in target.modules:
        if modules.has_zero3_engine(module) or any(modules.is_engine_hook(h, gone) for h in pytorch.hooks_on(module)):
            yield f"DeepSpeed still hooks a {type(module).__name__}"
    for param in target.params:
        if parameters.has_engine_attributes(param) or any(map(closures.is_engine_hook, pytorch.gradient_hooks(param))):
            yield f"DeepSpeed still hooks {_name(target, param)}"
    if plan.placement == "sharded":
        for param in filter(parameters.has_lost_its_shard, target.params):
            yield f"{_name(target, param)} has no shard"
    elif plan.destination is None:
        if not guards.is_discarded(target.model) and target.model in target.modules:
            yield "the model does not refuse to run"
    else:
        for param, shape in zip(target.params, expected, strict=True):
            if partitions.is_partitioned(param) or partitions.whole_shape(param) != shape:
                yield f"{_name(target, param)} is not whole, with the shape {tuple(shape)}"
            elif param.device != plan.destination and not (param.is_meta or plan.stays or plan.is_stuck):
                yield f"{_name(target, param)} is on {param.device}"


def _name(target: Target, param: torch.Tensor) -> str:
    return next((name for name, each in target.model.named_parameters() if each is param), "a parameter")
