"""The tensors that a piece of code made and left behind.

It counts storages and not the heap, which also grows with whatever is imported or compiled on first use.
"""

import gc
import weakref

import torch
from torch import nn

from .._compat import census, engines, partitions, pytorch
from .inventory import Inventory, has_storage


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
                kind = f"{type(tensor).__name__} {tuple(tensor.shape)}, {tensor.dtype} on {tensor.device}"
                left[key] = kind, tensor.untyped_storage().nbytes()
        return sorted(left.values(), key=lambda entry: -entry[1])

    def _expected(self) -> set[int]:
        owned = Inventory()
        for engine in census.running():
            owned.add_parts(engines.parts_of(engine))
        for module in (reference() for reference in self._modules):
            state = vars(module) if module is not None else {}
            for table in ("_parameters", "_buffers"):
                for tensor in dict.values(state.get(table, {})):  # ZeRO-3's own table gathers what is read from it.
                    owned.add_helper("", tensor)
                    if tensor is not None and partitions.is_partitioned(tensor):
                        owned.add_helper("", partitions.shard(tensor))
        return {*self._storages.entries, *owned.entries}


def _tensors() -> list[torch.Tensor]:
    return [tensor for tensor in census.instances(torch.Tensor) if pytorch.is_ordinary(tensor) and has_storage(tensor)]
