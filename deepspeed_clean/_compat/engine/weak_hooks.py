"""The hooks and graphs through which C++ keeps an engine alive, where the collector cannot see."""

import contextlib
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from .. import closures
from . import anatomy

_STRONG_HOOKS = "_deepspeed_clean_gradient_hooks"
_BUFFERS = ("bit16_groups_flat", "parallel_partitioned_bit16_groups", "bf16_groups_flat", "bf16_partitioned_groups")


def _weakly(function: Callable[..., Any]) -> Callable[..., Any]:
    reference = weakref.WeakMethod(function) if isinstance(function, MethodType) else weakref.ref(function)

    def call_if_alive(*args: Any) -> Any:
        alive = reference()
        return None if alive is None else alive(*args)

    return call_if_alive


def weaken_gradient_hooks(engine: Any) -> None:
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


def detach_from_parameters(engine: Any) -> None:
    """Older releases keep tensors that were computed from parameters, and whose graphs hold those from C++."""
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


def without_engine(callback: Callable[..., Any] | None) -> Callable[..., Any] | None:
    """The same callback for an output's backward hook, with only a weak reference to the engine."""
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
