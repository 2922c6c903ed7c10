"""Outputs that modules keep, such as a loss or an activation to log.

An output's graph leads back to its module through C++, where the collector cannot see the cycle.
"""

from collections import deque
from typing import Any, NoReturn

import torch
from torch import nn

from .._compat import autograd
from ..engine.view import modules_in
from ..errors import DestroyedError

_DEEPEST = 3


def detach(model: nn.Module, before: int) -> bool:
    """Give the modules the same values without a graph, where that ends in a node with a number below `before`.

    Whoever else has such an output keeps its graph. Returns whether there was any.
    """
    count = 0

    def without_graph(value: Any, depth: int) -> Any:
        nonlocal count
        if isinstance(value, torch.Tensor):
            if (node := autograd.node_of(value)) is None or autograd.number_of(node) >= before:
                return value
            count += 1
            (copy := value.detach().requires_grad_()).register_hook(_refuse)
            return copy
        if depth and isinstance(value, dict | list | deque):
            for key, each in list(dict.items(value) if isinstance(value, dict) else enumerate(value)):
                if (new := without_graph(each, depth - 1)) is not each:
                    value[key] = new
        elif depth and isinstance(value, tuple):
            items = [without_graph(each, depth - 1) for each in value]
            if any(new is not each for new, each in zip(items, value, strict=True)):
                return (
                    tuple.__new__(type(value), items)
                    if type(value).__module__ != "torch.return_types"
                    else type(value)(items)
                )
        return value

    for module in modules_in(model):
        without_graph(vars(module), _DEEPEST + 1)
    return count > 0


@torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
def _refuse(_: object) -> NoReturn:
    raise DestroyedError(
        "A module kept this tensor from before its engine's last update, or the engine was dropped, so it has lost "
        "its graph. To keep that, call deepspeed_clean.patch(skip='collectable')."
    )
