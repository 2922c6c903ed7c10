"""Autograd graphs: reading their nodes, and letting go of them."""

import contextlib
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.autograd.graph import Node

from .. import closures
from . import references

_OUTPUT_HOOKS = "_backward_hook_managers"
_MOST_NODES = 200_000


def is_in_a_graph(param: Any) -> bool:
    """Return whether anything besides the Python object refers to the parameter from C++."""
    return bool(param._use_count() > 1)


def node_of(tensor: torch.Tensor) -> Any:
    # Merely asking raises for a view that was made under `no_grad` and whose base has changed since.
    with contextlib.suppress(RuntimeError), torch._C.DisableTorchFunctionSubclass():
        return tensor.grad_fn
    return None


def cut_off(tensor: torch.Tensor, refuse: Callable[[object], NoReturn]) -> None:
    """Take a tensor's graph from it. It keeps its value, and a backward pass from it calls `refuse`."""
    for manager in vars(tensor).pop(_OUTPUT_HOOKS, ()):
        manager.remove_hooks()
    if node_of(tensor) is not None and not tensor._is_view():  # A view cannot be detached in place.
        tensor.detach_().requires_grad_()
        tensor._backward_hooks = None
        tensor.register_hook(refuse)


def empty_node(node: Any, refuse: Callable[[Any], NoReturn]) -> None:
    """Drop the node's references to what it saved for a backward pass, as that pass would have."""
    for _, saved in references.saved_by(node):
        with contextlib.suppress(RuntimeError):  # Freed, undefined, or packed by hooks such as checkpointing's.
            saved.register_hooks(lambda _: None, refuse)
    if closures.is_deepspeeds(getattr(node, "_forward_cls", None)):  # They keep modules and inputs as attributes.
        vars(node).update({name: refuse if callable(value) else None for name, value in vars(node).items()})


def next_node_number() -> int:
    """Return the number of the next autograd node.

    Each thread numbers its nodes in the order in which it makes them.
    """
    return int(torch._C._autograd._get_sequence_nr())


def number_of(node: Any) -> int:
    return int(node._sequence_nr())


def nodes_made_in(numbers: range, tensor: torch.Tensor, seen: set[Node]) -> list[Node]:
    """Return the nodes with these numbers behind a tensor, apart from those seen. It adds to `seen`."""
    found, stack = [], [node_of(tensor)]
    while stack and len(seen) < _MOST_NODES:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            number = node._sequence_nr()
            if number in numbers:
                found.append(node)
            if number >= numbers.start:  # What an older node leads to is older still.
                stack += (source for source, _ in node.next_functions)
    return found


def drop_queued_gradients() -> None:
    """Empty this thread's queue, where a backward pass that raised leaves the gradients that it had yet to pass on.

    A pass takes the nodes with the highest numbers first, so this one goes through all the others before its own.
    """
    with torch.inference_mode(False), torch.enable_grad():
        result: Any = torch.zeros((), device="cpu", requires_grad=True).clone()
        result.grad_fn._set_sequence_nr(0)
        result.backward()


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """Call back when the running backward pass ends, unless it raises."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def attach_to_graph(tensor: torch.Tensor, token: object) -> bool:
    """Make the tensor's graph refer to the token for as long as it lives. False if it has none."""
    if (node := node_of(tensor)) is not None:
        node.metadata[id(token)] = token
    return node is not None
