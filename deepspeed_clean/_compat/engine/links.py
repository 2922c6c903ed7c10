"""The links from parameters back to their engine.

Some run through C++, where the collector cannot see them. On a shared parameter, a newer engine's have replaced an
older one's.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import MethodType
from typing import Any

import torch
from deepspeed.runtime.engine import DeepSpeedEngine

from .. import closures
from . import anatomy

_STRONG_HOOKS = "_deepspeed_clean_gradient_hooks"
_BUFFERS = ("bit16_groups_flat", "parallel_partitioned_bit16_groups", "bf16_groups_flat", "bf16_partitioned_groups")


def _weakly(function: Callable[..., object]) -> Callable[..., object]:
    reference = weakref.WeakMethod(function) if isinstance(function, MethodType) else weakref.ref(function)

    def call_if_alive(*args: object) -> object:
        alive = reference()
        return None if alive is None else alive(*args)

    return call_if_alive


def weaken_gradient_hooks(engine: DeepSpeedEngine) -> None:
    """Let the optimizer own its gradient hooks. PyTorch holds them from C++."""
    wrapper = anatomy.wrapper_of(engine)
    if _STRONG_HOOKS in wrapper or not wrapper:
        return
    handles, hooks = wrapper.get("_grad_acc_hooks", []), wrapper.setdefault(_STRONG_HOOKS, [])
    # Releases before 0.16 hook each parameter's accumulator node and keep it, and the node keeps the parameter.
    nodes = wrapper.get("grad_accs", [])
    for index, handle in enumerate(handles):
        table = handle.hooks_dict_ref() or {}
        if handle.id in table:
            hooks.append(table[handle.id])
            if nodes:
                handle.remove()
                handles[index] = nodes[index].variable.register_post_accumulate_grad_hook(_weakly(hooks[-1]))
            else:
                table[handle.id] = _weakly(hooks[-1])
    nodes.clear()


def detach_from_parameters(engine: DeepSpeedEngine) -> None:
    """Detach the optimizer's tensors from the parameters.

    Older releases keep tensors that were computed from parameters, and whose graphs hold those from C++.
    """
    wrapper = anatomy.wrapper_of(engine)
    for param in anatomy.trained_parameters(engine):
        mapping = vars(param).get("_hp_mapping")
        if mapping is not None and mapping.lp_fragment.requires_grad:
            mapping.lp_fragment = mapping.lp_fragment.detach()
    for name in _BUFFERS:
        _detach_in(wrapper.get(name, []))


def _detach_in(tensors: list[Any]) -> None:
    for index, entry in enumerate(tensors):
        if isinstance(entry, list):
            _detach_in(entry)
        elif entry.requires_grad:
            tensors[index] = entry.detach()


def weak_callback(callback: Callable[..., object] | None) -> Callable[..., object] | None:
    """Return the same callback for an output's backward hook, with only a weak reference to the engine."""
    if callback is None:
        return None
    if isinstance(callback, MethodType):
        return _weakly(callback)
    for cell, found in closures.cells(callback, 0):
        if issubclass(type(found), anatomy.ENGINE_CLASSES):
            cell.cell_contents = weakref.proxy(found)

    def call_if_alive() -> None:
        with contextlib.suppress(ReferenceError):
            callback()

    return call_if_alive


def _owns_mapping(engine: DeepSpeedEngine, param: torch.Tensor) -> bool:
    """Return whether this engine's optimizer mapped the parameter.

    A parameter's `_hp_mapping` refers to its optimizer's table of gradients, which tells whose it is.
    """
    wrapper = anatomy.wrapper_of(engine)
    table = wrapper.get("averaged_gradients", wrapper.get("fp32_groups_gradient_dict"))
    return table is not None and getattr(vars(param).get("_hp_mapping"), "gradient_dict", None) is table


@contextlib.contextmanager
def keeping_foreign_mappings(engine: DeepSpeedEngine) -> Iterator[None]:
    """Keep other engines' mappings through this block.

    Stock `destroy` clears each `_hp_mapping`, even a newer engine's, whose master weights then read as zeros.
    """
    params = [param for param in anatomy.trained_parameters(engine) if not _owns_mapping(engine, param)]
    mappings = [(param, vars(param)["_hp_mapping"]) for param in params if "_hp_mapping" in vars(param)]
    try:
        yield
    finally:
        for param, mapping in mappings:
            vars(param)["_hp_mapping"] = mapping


def relink(engine: DeepSpeedEngine, params: Iterable[torch.Tensor], gone: set[int]) -> None:
    """Give these parameters back to a running engine, now that the objects with the ids in `gone` are destroyed."""
    optimizer, wrapper = vars(engine).get("optimizer"), anatomy.wrapper_of(engine)
    own = set(map(id, anatomy.parameters_of(engine)))
    trained = set(map(id, anatomy.trained_parameters(engine)))
    params = [param for param in params if id(param) in own]
    for param in params:
        for name in ("_z3_optimizer", "_zero_optimizer"):
            if id(vars(param).get(name)) in gone:
                vars(param)[name] = optimizer if wrapper else None
    stale = [p for p in params if id(p) in trained and "_hp_mapping" in vars(p) and not _owns_mapping(engine, p)]
    if stale and "bit16_groups" in wrapper:
        for index, group in enumerate(wrapper["bit16_groups"]):
            current = [param.data for param in group]
            optimizer._update_model_bit16_weights(index)
            for position, (param, values) in enumerate(zip(group, current, strict=True)):
                param.data.copy_(values)
                if "param_idx_in_group" in vars(param):
                    param.param_idx_in_group = position
    if stale and hasattr(optimizer, "_link_all_hp_params"):
        optimizer._link_all_hp_params()
        optimizer._hp_optimizer_states_linked = False
