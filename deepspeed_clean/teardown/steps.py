"""Phase three: the steps that take an engine apart. None is a collective, and each can be repeated."""

from .._compat import census, engines, modules, parameters, process
from . import guards, tombstone
from .target import Target


def stop_engines(target: Target) -> None:
    for facts in target.engines:
        if facts.stand_in is not None:
            engines.stock_destroy(facts.stand_in)
            facts.stand_in = None


def remove_hooks(target: Target) -> None:
    for facts in target.engines:
        for handle in facts.handles:
            handle.remove()
    part_ids = target.part_ids
    for module in (*target.modules, *target.shared_modules):
        modules.remove_unhandled_hooks(module, part_ids)


def clean_modules(target: Target) -> None:
    leaves = {id(module) for facts in target.engines for module in facts.leaves}
    settings = {module: kept for facts in target.engines for module, kept in facts.user_settings.items()}
    for module in target.modules:
        modules.strip(module, leaf=id(module) in leaves, keep=settings.get(module, {}))


def clean_parameters(target: Target) -> None:
    optional = {name for facts in target.engines for name in facts.optional_names}
    for param in target.params:
        param.grad = None
        parameters.strip_engine(param, optional)


def leave_shared_layers(target: Target) -> None:
    """Cut what leads from another engine's layers back to this one."""
    part_ids = target.part_ids
    for param in target.shared_params:
        parameters.unlink_shared(param, part_ids, target.others)
    for other in target.others if target.shared_modules else ():
        offload, model = engines.offload_of(other), engines.model_of(other)
        if offload is not None and model is not None:
            for module in model.modules():
                modules.hand_over(module, part_ids, offload)


def empty_engines(target: Target) -> None:
    for part in target.parts.values():
        tombstone.bury(part)


def guard_shards(target: Target) -> None:
    for module in target.modules:
        guards.update_sharded(module)


def restore_process(target: Target) -> None:
    """Process-wide state goes with the last engine that uses it."""
    process.remove_from_module_stack(set(map(id, target.modules)))
    if process.is_inside_zero_init():
        return
    process.clean_torch_classes()
    if any(engines.offload_of(other) is not None for other in target.others):
        return
    process.free_gather_buffers()
    # With patch() on, the next engine that needs ZeRO-3's F.linear gets it back.
    if process.is_linear_replaced() and (census.is_tracking() or not process.has_waiting_shards()):
        process.restore_linear()
