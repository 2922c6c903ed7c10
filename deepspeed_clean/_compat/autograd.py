"""Autograd graphs that outlive their engine: finding them, and letting go of them."""

import contextlib
import weakref
from collections.abc import Iterable
from typing import Any, NoReturn

import torch

from ..errors import DestroyedError
from . import census, closures, references

_OUTPUT_HOOKS = "_backward_hook_managers"
_MOST_NODES = 200_000
_LAST_LOSS = "_deepspeed_clean_last_loss"


def remember_loss(engine: Any, loss: Any) -> None:
    if isinstance(loss, torch.Tensor):
        vars(engine)[_LAST_LOSS] = weakref.ref(loss)


def last_loss(engine: Any) -> torch.Tensor | None:
    reference = vars(engine).get(_LAST_LOSS)
    return None if reference is None else reference()


def is_in_a_graph(param: Any) -> bool:
    """Whether anything besides the Python object refers to the parameter from C++."""
    return bool(param._use_count() > 1)


def _node_of(tensor: torch.Tensor) -> Any:
    # Merely asking raises for a view that was made under `no_grad` and whose base has changed since.
    with contextlib.suppress(RuntimeError), torch._C.DisableTorchFunctionSubclass():
        return tensor.grad_fn
    return None


def computed_from(params: Iterable[torch.Tensor]) -> tuple[list[torch.Tensor], set[Any]]:
    """The tensors and nodes that depend on at least two of these parameters. Searches the heap.

    What depends on just one is the user's own copy or view of it, not the result of a forward pass.
    """
    tensors = [(tensor, node) for tensor in census.instances(torch.Tensor) if (node := _node_of(tensor)) is not None]
    users = _users_by_node(node for _, node in tensors)
    ids = set(map(id, params))
    origins: dict[Any, set[int]] = {node: set() for node in users}
    queue = [(node, id(node.variable)) for node in users if id(getattr(node, "variable", None)) in ids]
    for node, origin in queue:
        if len(origins[node]) < 2 and origin not in origins[node]:
            origins[node].add(origin)
            queue += [(user, origin) for user in users[node]]
    nodes = {node for node, found in origins.items() if len(found) == 2}
    return [tensor for tensor, node in tensors if node in nodes], nodes


def _users_by_node(ends: Iterable[Any]) -> dict[Any, list[Any]]:
    """Every node of the graphs with these ends, and the nodes that take its result."""
    users: dict[Any, list[Any]] = {node: [] for node in ends}
    queue = list(users)
    for node in queue:
        for source, _ in node.next_functions:
            if source is not None:
                if source not in users:
                    queue.append(source)
                users.setdefault(source, []).append(node)
    return users


@torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
def _refuse(_: Any) -> NoReturn:
    raise DestroyedError("The engine that computed this tensor was destroyed, so it cannot be backpropagated.")


def cut_off(tensor: torch.Tensor) -> None:
    """Take a tensor's graph from it. It keeps its value, and says why it cannot be backpropagated."""
    for manager in vars(tensor).pop(_OUTPUT_HOOKS, ()):
        manager.remove_hooks()
    if _node_of(tensor) is not None and not tensor._is_view():  # A view cannot be detached in place.
        tensor.detach_().requires_grad_()
        tensor._backward_hooks = None
        tensor.register_hook(_refuse)


def empty_node(node: Any) -> None:
    """Drop the node's references to what it saved for a backward pass, as that pass would have."""
    for _, saved in references.saved_by(node):
        with contextlib.suppress(RuntimeError):  # Freed, undefined, or packed by hooks such as checkpointing's.
            saved.register_hooks(lambda _: None, _refuse)
    if closures.is_deepspeeds(getattr(node, "_forward_cls", None)):  # They keep modules and inputs as attributes.
        vars(node).update({name: _refuse if callable(value) else None for name, value in vars(node).items()})


def next_node_number() -> int:
    """Nodes are numbered in the order in which this thread makes them."""
    return int(torch._C._autograd._get_sequence_nr())


def nodes_made_in(numbers: range, tensor: torch.Tensor, seen: set[Any]) -> list[Any]:
    """The nodes with these numbers behind a tensor, apart from those seen. It adds to `seen`."""
    found, stack = [], [_node_of(tensor)]
    while stack and len(seen) < _MOST_NODES:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            number = node._sequence_nr()
            if number in numbers:
                found.append(node)
            if number >= numbers.start:  # What an older node leads to is older still.
                stack += (source for source, _ in node.next_functions)
    return found


def attach_to_graph(tensor: torch.Tensor, token: object) -> bool:
    """Make the tensor's graph refer to the token for as long as it lives. False if it has none."""
    if (node := _node_of(tensor)) is not None:
        node.metadata[id(token)] = token
    return node is not None
