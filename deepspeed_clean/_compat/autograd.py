"""Autograd graphs that outlive their engine, and the hooks through which C++ keeps an engine alive."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import nn

from ..errors import DestroyedError
from . import census, closures, engines

_OUTPUT_HOOKS = "_backward_hook_managers"
_STRONG_HOOKS = "_deepspeed_clean_gradient_hooks"


def may_have_open_graph(params: Iterable[Any], *, mid_step: bool) -> bool:
    """A cheap test for a graph that still has its saved tensors. It counts references to the weights from C++.

    One is Python's, and a finished graph adds one to a trainable parameter. More mean that it was saved.
    """
    return any(param._use_count() > 1 + (param.requires_grad and not mid_step) for param in params)


def is_mid_step(engine: Any) -> bool:
    """Whether the engine has run a forward pass since its last step."""
    return bool(getattr(vars(engine).get("tput_timer"), "started", False))


def _node_of(tensor: torch.Tensor) -> Any:
    # Merely asking raises for a view that was made under `no_grad` and whose base has changed since.
    with contextlib.suppress(RuntimeError), torch._C.DisableTorchFunctionSubclass():
        return tensor.grad_fn
    return None


def nodes_after(params: Collection[torch.Tensor]) -> list[Any]:
    """The nodes, in any graph that Python can reach, that depend on these parameters. Searches the heap."""
    ids = set(map(id, params))
    queue = list(dict.fromkeys(filter(None, map(_node_of, census.instances(torch.Tensor)))))
    users: dict[Any, list[Any]] = {node: [] for node in queue}
    for node in queue:
        for source, _ in node.next_functions:
            if source is not None:
                if source not in users:
                    queue.append(source)
                users.setdefault(source, []).append(node)
    found = [node for node in queue if not node.next_functions and id(getattr(node, "variable", None)) in ids]
    seen = set(found)
    for node in found:
        fresh = dict.fromkeys(user for user in users[node] if user not in seen)
        seen.update(fresh)
        found += fresh
    return found


def _refuse(_: Any) -> NoReturn:
    raise DestroyedError("The engine that computed this tensor was destroyed, so it cannot be backpropagated.")


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _saved_tensors(node: Any) -> Iterator[Any]:
    kind: type = type(node)
    for name in _saved_names(kind):
        with contextlib.suppress(RuntimeError):  # A backward pass has freed them.
            saved = getattr(node, name)
            yield from saved if isinstance(saved, tuple) else (saved,)


def empty_node(node: Any) -> None:
    """Drop the node's references to what it saved for a backward pass, as that pass would have."""
    for saved in _saved_tensors(node):
        with contextlib.suppress(RuntimeError):  # Freed, undefined, or packed by hooks such as checkpointing's.
            saved.register_hooks(lambda _: None, _refuse)
    if closures.is_deepspeeds(getattr(node, "_forward_cls", None)):  # They keep modules and inputs as attributes.
        vars(node).update({name: _refuse if callable(value) else None for name, value in vars(node).items()})


def _is_computed(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and _node_of(value) is not None


def stored_outputs(module: nn.Module) -> list[torch.Tensor]:
    return list(filter(_is_computed, vars(module).values()))


def unhook_output(tensor: torch.Tensor) -> None:
    for manager in vars(tensor).pop(_OUTPUT_HOOKS, ()):
        manager.remove_hooks()


def detach_auxiliary_losses(module: nn.Module) -> None:
    """DeepSpeed's expert layers keep their last loss, whose graph would stop the model from being copied."""
    if closures.is_deepspeeds(type(module)):
        state = vars(module)
        state.update({name: value.detach() for name, value in state.items() if _is_computed(value)})


def _weakly(function: Callable[..., Any]) -> Callable[..., Any]:
    reference = weakref.WeakMethod(function) if isinstance(function, MethodType) else weakref.ref(function)

    def call_if_alive(*args: Any) -> Any:
        alive = reference()
        return None if alive is None else alive(*args)

    return call_if_alive


def weaken_gradient_hooks(engine: Any) -> None:
    """Let the optimizer own its gradient hooks. PyTorch holds them from C++, where the collector cannot look."""
    wrapper = engines.wrapper_of(engine)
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
    wrapper = engines.wrapper_of(engine)
    for param in engines.trained_parameters(engine):
        mapping = vars(param).get("_hp_mapping")
        if mapping is not None and mapping.lp_fragment.requires_grad:
            mapping.lp_fragment = mapping.lp_fragment.detach()
    for name in (
        "bit16_groups_flat",
        "parallel_partitioned_bit16_groups",
        "bf16_groups_flat",
        "bf16_partitioned_groups",
    ):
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
        if issubclass(type(found), census.ENGINE_CLASSES):
            cell.cell_contents = weakref.proxy(found)

    def call_if_alive() -> None:
        with contextlib.suppress(ReferenceError):
            callback()

    return call_if_alive
