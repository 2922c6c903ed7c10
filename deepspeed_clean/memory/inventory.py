"""A list of an engine's storages that keeps none of them alive, to see afterwards which were freed."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from .._compat import accelerator, closures, fp8, pytorch, roles
from ..reports import Place, Role
from . import parked

_ATOMS = frozenset({type(None), bool, int, float, str})


class Entry(NamedTuple):
    name: str
    role: Role
    place: Place
    address: int
    nbytes: int
    reference: StorageWeakRef


def has_storage(tensor: torch.Tensor) -> bool:
    return pytorch.is_ordinary(tensor) and tensor.numel() > 0 and not tensor.is_meta


def describe(tensor: torch.Tensor) -> str:
    return f"{type(tensor).__name__} {tuple(tensor.shape)}, {tensor.dtype}"


def storage_sizes(tensors: Iterable[torch.Tensor]) -> dict[int, int]:
    """By the storages' ids."""
    return {pytorch.storage_id(t): t.untyped_storage().nbytes() for t in filter(has_storage, tensors)}


def total_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """The size of the tensors' storages, each counted once."""
    return sum(storage_sizes(tensors).values())


class Inventory:
    """Storages by their id, each under the first name that led to it. Those that are parked on disk are left out."""

    def __init__(self) -> None:
        self.entries: dict[int, Entry] = {}
        self._seen: set[int] = set()

    def add(self, name: str, tensor: torch.Tensor, role: Role = "other") -> None:
        tensor = fp8.memory_of(tensor)
        if has_storage(tensor) and (key := pytorch.storage_id(tensor)) not in self.entries:
            storage = tensor.untyped_storage()
            if (slot := parked.slot_of(storage)) is not None and slot.is_on_disk:
                return
            is_pinned = slot is not None or accelerator.is_pinned(tensor)
            place: Place = "pinned" if is_pinned else "host" if tensor.is_cpu else "device"
            self.entries[key] = Entry(name, role, place, storage.data_ptr(), storage.nbytes(), StorageWeakRef(storage))

    def add_parts(self, parts: Mapping[str, Any]) -> None:
        """Add what an engine's parts refer to through containers and DeepSpeed's helper objects."""
        self._seen.update(map(id, parts.values()))
        for role, path, value in roles.attributes(parts):
            self.add_helper(path, value, role)

    def add_helper(self, name: str, root: Any, role: Role = "other") -> None:
        for tensor in _tensors_from(root, self._seen):
            self.add(name, tensor, role)
            if tensor.is_leaf and tensor.grad is not None:
                self.add(f"{name}.grad", tensor.grad, "gradients")

    def alive(self, expected: Iterable[torch.Tensor]) -> list[Entry]:
        """The entries that still exist, largest first, leaving out the storages of the expected tensors."""
        left = {key: entry for key, entry in self.entries.items() if not entry.reference.expired()}
        known = storage_sizes(expected) if left else ()
        return sorted((entry for key, entry in left.items() if key not in known), key=lambda entry: -entry.nbytes)


def _tensors_from(root: Any, seen: set[int]) -> Iterator[torch.Tensor]:
    """Nearest first, through containers and DeepSpeed's helper objects. It skips and adds to the ids in `seen`."""
    queue = [root]
    for found in queue:  # It grows meanwhile.
        kind = type(found)
        if kind in _ATOMS or id(found) in seen:
            continue
        seen.add(id(found))
        if issubclass(kind, torch.Tensor):
            yield found
        elif issubclass(kind, dict):
            queue += found.values()
        elif issubclass(kind, (list, tuple, set, deque)):
            queue += found
        elif closures.is_deepspeeds(kind) and not issubclass(kind, nn.Module):
            queue += getattr(found, "__dict__", {}).values()
