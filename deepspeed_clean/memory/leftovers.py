"""The tensors that a piece of code made and left behind.

It counts storages and not the heap, which also grows with whatever is imported or compiled on first use.
"""

import gc
import weakref

import torch
from torch import nn

from .._compat import census, pytorch
from . import owners
from .inventory import Inventory, describe, has_storage


class Baseline:
    """What exists at one moment. It keeps none of it alive."""

    def __init__(self) -> None:
        self._storages = Inventory()
        for tensor in _tensors():
            self._storages.add("", tensor)
        self._modules = [weakref.ref(module) for module in census.instances(nn.Module)]

    def leftovers(self) -> list[tuple[str, int]]:
        """A description and the size of each new storage, largest first.

        What belongs to an older model or to a running engine does not count: training changes those.
        """
        gc.collect()
        expected = self._expected()
        left = {}
        for tensor in _tensors():
            if (key := pytorch.storage_id(tensor)) not in expected:
                left[key] = f"{describe(tensor)} on {tensor.device}", tensor.untyped_storage().nbytes()
        return sorted(left.values(), key=lambda entry: -entry[1])

    def _expected(self) -> set[int]:
        older = [module for reference in self._modules if (module := reference()) is not None]
        owned = owners.take_stock(owners.named_tensors(older), census.running())
        return {*self._storages.entries, *owned.entries}


def _tensors() -> list[torch.Tensor]:
    return list(filter(has_storage, census.instances(torch.Tensor)))
