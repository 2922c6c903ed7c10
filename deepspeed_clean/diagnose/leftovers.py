"""The tensors that a piece of code made and left behind.

It counts storages and not the heap, which also grows with whatever is imported or compiled on first use.
"""

import gc
import weakref

import torch
from torch import nn

from .. import heap
from .._compat import pytorch
from ..engine import registry
from ..engine.inventory import Inventory, describe, has_storage
from ..engine.view import State


class Baseline:
    """What exists at one moment. It keeps none of it alive."""

    def __init__(self) -> None:
        self._storages = Inventory()
        for tensor in _tensors():
            self._storages.add("", tensor)
        self._modules = [weakref.ref(module) for module in heap.instances(nn.Module)]

    def leftovers(self) -> list[tuple[str, int]]:
        """Return a description and the size of each new storage, largest first.

        What belongs to an older model or to a running engine does not count: training changes those.
        """
        gc.collect()
        older = [module for reference in self._modules if (module := reference()) is not None]
        expected = {*self._storages.entries, *Inventory(older, registry.find(State.RUNNING)).entries}
        left = {}
        for tensor in _tensors():
            if (key := pytorch.storage_id(tensor)) not in expected:
                left[key] = f"{describe(tensor)} on {tensor.device}", tensor.untyped_storage().nbytes()
        return sorted(left.values(), key=lambda entry: -entry[1])


def _tensors() -> list[torch.Tensor]:
    return list(filter(has_storage, heap.instances(torch.Tensor)))
