"""Freeing autograd graphs, and the variables of a failed call that its traceback keeps.

A finished graph still holds every parameter, and an unfinished one its activations too.
"""

import gc
import sys
import traceback
from collections.abc import Collection, Iterable
from types import CellType, FrameType
from typing import NoReturn

import torch
from torch.autograd.graph import Node

from .. import heap
from .._compat import autograd, pytorch
from ..errors import DestroyedError, with_causes
from .target import Target


def release_graphs(target: Target) -> None:
    clear_frames({*target.part_ids, *map(id, target.modules)}, {"torch", "deepspeed", "deepspeed_clean"})
    # The last loss is usually all that holds a graph, and knowing it saves a search of the heap.
    for facts in target.engines:
        if (loss := facts.engine.bookkeeping.last_loss()) is not None:
            autograd.cut_off(loss, _refuse)
    if target.engines and any(map(autograd.is_in_a_graph, target.params)):
        tensors, nodes = _computed_from(target.params)
        for node in nodes:  # Views keep their graphs, so those are emptied too.
            autograd.empty_node(node, _refuse)
        for tensor in tensors:
            autograd.cut_off(tensor, _refuse)


def _computed_from(params: Iterable[torch.Tensor]) -> tuple[list[torch.Tensor], set[Node]]:
    """Return the tensors and nodes that depend on at least two of these parameters. Searches the heap.

    What depends on just one is the user's own copy or view of it, not the result of a forward pass.
    """
    tensors = [(each, node) for each in heap.instances(torch.Tensor) if (node := autograd.node_of(each)) is not None]
    users = _users_by_node(node for _, node in tensors)
    ids = set(map(id, params))
    origins: dict[Node, set[int]] = {node: set() for node in users}
    queue = [(node, leaf) for node in users if (leaf := id(getattr(node, "variable", None))) in ids]
    for node, origin in queue:
        if len(origins[node]) < 2 and origin not in origins[node]:
            origins[node].add(origin)
            queue += [(user, origin) for user in users[node]]
    nodes = {node for node, found in origins.items() if len(found) == 2}
    return [tensor for tensor, node in tensors if node in nodes], nodes


def _users_by_node(ends: Iterable[Node]) -> dict[Node, list[Node]]:
    """Return every node of the graphs with these ends, and the nodes that take its result."""
    users: dict[Node, list[Node]] = {node: [] for node in ends}
    queue = list(users)
    for node in queue:
        for source, _ in node.next_functions:
            if source is not None:
                if source not in users:
                    queue.append(source)
                users.setdefault(source, []).append(node)
    return users


@torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
def _refuse(_: object) -> NoReturn:
    raise DestroyedError("The engine that computed this tensor was destroyed, so it cannot be backpropagated.")


def clear_frames(own: Collection[int], packages: Collection[str]) -> None:
    """Start where one of the packages was handed an object with one of these ids. The caller's frames stay whole."""
    errors = with_causes(
        sys.exc_info()[1], getattr(sys, "last_value", None)
    )  # A notebook keeps the last that it showed.
    for trace in (getattr(sys, "last_traceback", None), *(error.__traceback__ for error in errors)):
        inside = False
        for frame, _ in traceback.walk_tb(trace):
            if inside := inside or _is_inside(frame, own, packages):
                pytorch.clear_frame(frame)


def _is_inside(frame: FrameType, own: Collection[int], packages: Collection[str]) -> bool:
    if str(frame.f_globals.get("__name__")).partition(".")[0] not in packages:
        return False
    # Not `f_locals`: up to Python 3.12 it makes a copy that outlives `frame.clear()`.
    held = gc.get_referents(frame)
    held += gc.get_referents(*(found for found in held if type(found) in (CellType, tuple)))
    return any(id(found) in own for found in held)
