"""The storages that Python can see at one moment. A set keeps none of them alive."""

from collections.abc import Iterable

import torch
from torch.autograd.graph import Node

from ... import heap
from ..._compat import autograd, partitions, pytorch, references
from ...engine import registry
from ...engine.inventory import Entry, Inventory
from ...reports import Place

StorageSet = dict[int, Entry]


def all_tensors() -> list[torch.Tensor]:
    """Return every tensor. Searches the heap."""
    return heap.instances(torch.Tensor)


def take(tensors: list[torch.Tensor] | None = None) -> StorageSet:
    """Return the tensors' storages. Gathered ZeRO-3 parameters have a role, and all else is "other"."""
    tensors = all_tensors() if tensors is None else tensors
    inventory = Inventory()
    with torch._C.DisableTorchFunction():
        for param in filter(partitions.is_partitioned, tensors):
            inventory.add("", param, "gathered_parameters")
            inventory.add_earlier_copies("", param)
        for tensor in filter(pytorch.is_ordinary, tensors):
            inventory.add("", tensor)
            for name, found in references.of_tensor(tensor):
                if name == ".grad":
                    inventory.add("", found)
    return inventory.entries


def has_nodes(numbers: range, tensors: list[torch.Tensor]) -> bool:
    """Return whether the graphs of these tensors have a node with one of these numbers."""
    seen: set[Node] = set()
    return any(autograd.nodes_made_in(numbers, tensor, seen) for tensor in tensors)


def alive(found: StorageSet) -> StorageSet:
    return {key: entry for key, entry in found.items() if not entry.reference.expired()}


def without(found: StorageSet, others: Iterable[int]) -> StorageSet:
    return {key: found[key] for key in found.keys() - others}


def size(found: StorageSet, *places: Place) -> int:
    return sum(entry.nbytes for entry in found.values() if not places or entry.place in places)


def training_state() -> set[int]:
    """Return the storages of weights and optimizer state.

    Some are made late, such as those of a rarely chosen expert.
    """
    entries = Inventory(engines=registry.find()).entries
    return {key for key, entry in entries.items() if entry.role in ("weights", "master_weights", "optimizer_state")}
