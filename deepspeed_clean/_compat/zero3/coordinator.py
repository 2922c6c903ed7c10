"""When ZeRO-3 releases weights in a backward pass, and the cache in which older releases keep every coordinator."""

import functools
from dataclasses import dataclass
from types import MethodType
from typing import Any, TypeAlias

import torch
from deepspeed.runtime.zero import partitioned_param_coordinator
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator
from deepspeed.utils import z3_leaf_module
from torch import nn

from .. import closures, pytorch

Coordinator: TypeAlias = PartitionedParameterCoordinator

_METHOD = "_PartitionedParameterCoordinator__params_to_release"

HOLDS_RECOMPUTED = hasattr(partitioned_param_coordinator, "update_recompute_parameters")
_IN_BACKWARD = "_PartitionedParameterCoordinator__active_backward_submodules"


def _shared_cache() -> Any:
    method = vars(Coordinator).get(_METHOD)
    layers = [method, *(found for _, found in closures.cells(method))]
    return next((layer for layer in layers if hasattr(layer, "cache_clear")), None)


def clear_shared_cache() -> None:
    if (cache := _shared_cache()) is not None:
        cache.cache_clear()


def give_own_cache(coordinator: Coordinator) -> None:
    if (cache := _shared_cache()) is not None:
        vars(coordinator)[_METHOD] = functools.cache(MethodType(cache.__wrapped__, coordinator))


@dataclass
class _ForwardCall:
    remaining: int = 0


class _CountingApply:
    """The `apply` of one module's `post_bwd_fn`, through which each of its inputs passes."""

    def __init__(self, function: Any) -> None:
        self._function, self._apply, self._call = function, function.apply, _ForwardCall()

    def __call__(self, tensor: torch.Tensor) -> Any:
        output = self._apply(tensor)
        node = output.grad_fn
        if getattr(node, "_forward_cls", None) is self._function:  # `torch.func` puts a class of its own there.
            count = node.module.ds_grads_remaining
            if count == 1:
                self._call = _ForwardCall()
            self._call.remaining, node.call = count, self._call
        return output


def _backward(original: Any, node: Any, *gradients: Any) -> object:
    if (call := getattr(node, "call", None)) is not None:
        node.module.ds_grads_remaining = call.remaining
        call.remaining -= 1
    return original(node, *gradients)


def count_each_call(model: nn.Module) -> None:
    """Count the gradients that each call of a module awaits, and not only the last call.

    `ds_grads_remaining` is how many of a module's inputs await their gradient, and at 0 the weights are released. Each
    forward resets it. So of several calls before one backward pass, only the last would bring it to 0.
    """
    for module in model.modules():
        function = vars(module).get("post_bwd_fn")  # A class of this module's own, which ends with its engine.
        if function is not None and "apply" not in vars(function):
            function.apply = _CountingApply(function)
            function.backward = staticmethod(functools.partial(_backward, function.backward))


def _used_by(module: nn.Module) -> set[nn.Parameter]:
    return set(partitioned_param_coordinator.iter_params(module, recurse=z3_leaf_module(module)))


def fetched_for(module: nn.Module) -> list[nn.Parameter]:
    """Return the parameters that ZeRO-3 gathers for both passes of this module. It has none inside a leaf module."""
    return list(_used_by(module)) if "pre_bwd_fn" in vars(module) else []


def end_holds_on(module: nn.Module, offload: DeepSpeedZeRoOffload) -> None:
    """Let go of a module's frozen weights after its backward pass.

    Frozen weights that a checkpoint has recomputed are held by whichever module was in its backward pass then. That
    can be the whole model. They are not needed after their own module's, whose next call fetches them again.
    """
    running = vars(offload.param_coordinator)[_IN_BACKWARD]
    for holder in list(running.values()) if module.ds_id in running else ():
        if holder is not module and holder.ds_recompute_parameters:
            for param in (_used_by(module) & holder.ds_recompute_parameters) - _used_by(holder):
                holder.ds_recompute_parameters.discard(param)
                param.ds_active_sub_modules.discard(holder.ds_id)


def abandon_pass(offload: DeepSpeedZeRoOffload) -> None:
    """Forget the pass that was under way, and the order of modules that earlier ones have shown. It waits for nothing.

    Ranks can have stopped anywhere, and each prefetches by what it remembers.
    """
    coordinator = offload.param_coordinator
    offload.module.ds_inflight_param_registry.clear()
    if not coordinator.is_invalid_trace():
        coordinator._invalidate_trace()
    vars(coordinator).get(_IN_BACKWARD, {}).clear()
    for module in offload.module.modules():
        state = vars(module)
        state.get("ds_recompute_parameters", set()).clear()
        state.update({name: 0 for name in ("applied_pre_backward_ref_cnt", "ds_grads_remaining") if name in state})


class ExternalParameters:
    """The parameters that a model's modules use beyond their own, at one moment.

    ZeRO-3 learns of them in the middle of a pass, and from then on gathers them with those modules.
    """

    def __init__(self, model: nn.Module) -> None:
        modules = pytorch.modules_of(model)
        tables = (vars(module).get("_external_params") for module in modules)
        self._tables = [(table, dict(table)) for table in tables if table is not None]
        states = map(vars, pytorch.parameters_of(modules))
        self._unmarked = [state for state in states if state.get("is_external_param") is False]

    def restore(self) -> None:
        for table, entries in self._tables:
            table.clear()
            table.update(entries)
        for state in self._unmarked:
            state["is_external_param"] = False


def number_of(module: object) -> int | None:
    """Return the serial number that ZeRO-3 has given a module. It is the same on every rank."""
    return getattr(module, "__dict__", {}).get("ds_id")
