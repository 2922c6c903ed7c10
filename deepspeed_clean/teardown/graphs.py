"""Freeing autograd graphs. A finished one still holds every parameter; an unfinished one, its activations too."""

import weakref
from collections.abc import Iterable
from typing import Any, NoReturn

import torch

from .. import heap
from .._compat import autograd
from ..errors import DestroyedError
from . import frames
from .target import Target

_LAST_LOSS = "_deepspeed_clean_last_loss"


def remember_loss(engine: Any, loss: Any) -> None:
    if isinstance(loss, torch.Tensor):
        vars(engine)[_LAST_LOSS] = weakref.ref(loss)


def release_graphs(target: Target) -> None:
    frames.clear_inside({*target.part_ids, *map(id, target.modules)}, {"torch", "deepspeed", "deepspeed_clean"})
    # The last loss is usually all that holds a graph, and knowing it saves a search of the heap.
    for facts in target.engines:
        if (loss := vars(facts.engine).get(_LAST_LOSS, lambda: None)()) is not None:
            autograd.cut_off(loss, _refuse)
    if target.engines and any(map(autograd.is_in_a_graph, target.params)):
        tensors, nodes = _computed_from(target.params)
        for node in nodes:  # Views keep their graphs, so those are emptied too.
            autograd.empty_node(node, _refuse)
        for tensor in tensors:
            autograd.cut_off(tensor, _refuse)


def _computed_from(params: Iterable[torch.Tensor]) -> tuple[list[torch.Tensor], set[Any]]:
    """The tensors and nodes that depend on at least two of these parameters. Searches the heap.

    What depends on just one is the user's own copy or view of it, not the result of a forward pass.
    """
    tensors = [(each, node) for each in heap.instances(torch.Tensor) if (node := autograd.node_of(each)) is not None]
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
