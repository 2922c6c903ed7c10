"""A list of an engine's storages that keeps none of them alive, to see afterwards which were freed."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from .._compat import accelerator, closures, pytorch, roles
from ..reports import Place, Role

_ATOMS = frozenset({type(None), bool, int, float, str})


@dataclass(frozen=True)
class Entry:
    name: str
    role: Role
    place: Place
    address: int
    nbytes: int
    reference: StorageWeakRef


def has_storage(tensor: torch.Tensor) -> bool:
    return pytorch.is_ordinary(tensor) and not tensor.is_meta and tensor.numel() > 0


def describe(tensor: torch.Tensor) -> str:
    return f"{type(tensor).__name__} {tuple(tensor.shape)}, {tensor.dtype}"


def total_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """The size of the tensors' storages, each counted once."""
    return sum({pytorch.storage_id(t): t.untyped_storage().nbytes() for t in tensors if has_storage(t)}.values())


class Inventory:
    """Storages by their id, each under the first name that led to it."""

    def __init__(self) -> None:
        self.entries: dict[int, Entry] = {}
        self._seen: set[int] = set()

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return has_storage(tensor) and pytorch.storage_id(tensor) in self.entries

    def add(self, name: str, tensor: torch.Tensor, role: Role = "other") -> None:
        if has_storage(tensor) and (key := pytorch.storage_id(tensor)) not in self.entries:
            storage = tensor.untyped_storage()
            on_host: Place = "pinned" if accelerator.is_pinned(tensor) else "host"
            place = on_host if tensor.device == accelerator.HOST else "device"
            self.entries[key] = Entry(name, role, place, storage.data_ptr(), storage.nbytes(), StorageWeakRef(storage))

    def add_parts(self, parts: Mapping[str, Any]) -> None:
        """Add what an engine's parts refer to through containers and DeepSpeed's helper objects."""
        self._seen.update(map(id, parts.values()))
        for role, path, value in roles.attributes(parts):
            self.add_helper(path, value, role)

    def add_helper(self, name: str, root: Any, role: Role = "other") -> None:
        stack = [root]
        while stack:
            found = stack.pop()
            kind = type(found)
            if kind in _ATOMS or id(found) in self._seen or issubclass(kind, nn.Module):
                continue
            self._seen.add(id(found))
            if issubclass(kind, torch.Tensor):
                self.add(name, found, role)
                if found.is_leaf and found.grad is not None:
                    self.add(f"{name}.grad", found.grad, "gradients")
            elif issubclass(kind, dict):
                stack += found.values()
            elif issubclass(kind, (list, tuple, set, deque)):
                stack += found
            elif closures.is_deepspeeds(kind):
                stack += getattr(found, "__dict__", {}).values()

    def alive(self, expected: Iterable[torch.Tensor]) -> list[Entry]:
        """The entries that still exist, largest first, leaving out the storages of the expected tensors."""
        known = {pytorch.storage_id(tensor) for tensor in expected if has_storage(tensor)}
        left = [entry for key, entry in self.entries.items() if key not in known and not entry.reference.expired()]
        return sorted(left, key=lambda entry: -entry.nbytes)
