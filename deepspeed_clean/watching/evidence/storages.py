"""The storages that Python can see at one moment. A set keeps none of them alive."""

from collections.abc import Iterable
from typing import Any

import torch

from ... import heap
from ..._compat import autograd, partitions, references
from ...diagnose import owners
from ...engines import registry
from ...memory.inventory import Entry, Inventory
from ...reports import Place

StorageSet = dict[int, Entry]


def all_tensors() -> list[torch.Tensor]:
    """Searches the heap."""
    return heap.instances(torch.Tensor)


def take(tensors: list[torch.Tensor] | None = None) -> StorageSet:
    """Gathered ZeRO-3 parameters have a role; all else is "other"."""
    tensors = all_tensors() if tensors is None else tensors
    inventory = Inventory()
    with torch._C.DisableTorchFunction():
        for param in filter(partitions.is_partitioned, tensors):
            inventory.add("", param, "gathered_parameters")
        for tensor in tensors:
            inventory.add("", tensor)
            for name, found in references.of_tensor(tensor):
                if name == ".grad":
                    inventory.add("", found)
    return inventory.entries


def has_nodes(numbers: range, tensors: list[torch.Tensor]) -> bool:
    """Whether the graphs of these tensors have a node with one of these numbers."""
    seen: set[Any] = set()
    return any(autograd.nodes_made_in(numbers, tensor, seen) for tensor in tensors)


def alive(found: StorageSet) -> StorageSet:
    return {key: entry for key, entry in found.items() if not entry.reference.expired()}


def without(found: StorageSet, others: Iterable[int]) -> StorageSet:
    return {key: found[key] for key in found.keys() - others}


def size(found: StorageSet, *places: Place) -> int:
    return sum(entry.nbytes for entry in found.values() if not places or entry.place in places)


def training_state() -> set[int]:
    """The storages of weights and optimizer state. Some are made late, such as those of a rarely chosen expert."""
    whole = registry.with_models()
    entries = owners.inventory_of(whole.values(), list(whole)).entries
    return {key for key, entry in entries.items() if entry.role in ("weights", "master_weights", "optimizer_state")}
