"""Storages whose bytes are away: in a host buffer, or in a file.

A parked storage points at its slot, and owns it, so its tensors keep their values whatever becomes of their engine.
A GPU reads a host buffer across the link, and a CPU reads a file through a mapping. A GPU cannot read a file, so there
each access raises. Storages keep their addresses: a GPU's lie in an extent, and in host memory the file takes the
place of their pages. Only a plain `HostSlot`, for those who have switched that off, has an address of its own.
"""

import abc
import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch

from .._compat import HOST, accelerator, pytorch, references, storages
from ..reports import Role
from . import available, remapping
from .extents import Extent, Memory

Storage = torch.UntypedStorage
Buffer = torch.Tensor | Memory


@dataclass(frozen=True)
class Origin:
    """Where a storage was, and will be again."""

    role: Role
    device: torch.device
    stream: int | None  # The CUDA allocator reuses a freed block on the stream that allocated it, without waiting.
    is_pinned: bool


Places = dict[Storage, tuple[Origin, int]]  # The storages of an extent, with their offsets in it.


class Slot(abc.ABC):
    """Where a parked storage's bytes are."""

    def __init__(self, storage: Storage, origin: Origin, buffer: Buffer | None) -> None:
        """They lie in the buffer, or without one in a file."""
        self.origin, self.nbytes, self.buffer, self.is_on_disk = origin, storage.nbytes(), buffer, buffer is None
        self.storage = storages.WeakRef(storage)  # Meanwhile no other storage gets its key.
        self.need: available.Need | None = None  # Shared by the slots that return to the host together.

    @property
    def is_readable(self) -> bool:
        return self.origin.device == HOST or not self.is_on_disk

    @property
    @abc.abstractmethod
    def address(self) -> int:
        """Where the storage points."""

    @property
    def __array_interface__(self) -> dict[str, object]:
        return _interface(self.address, self.nbytes)

    def as_storage(self) -> Storage:
        """Return a storage on the original device, which keeps this slot alive."""
        if self.origin.device == HOST:
            return torch.from_numpy(np.asarray(self)).untyped_storage()
        return torch.as_tensor(_OnGpu(self, self.__array_interface__), device=self.origin.device).untyped_storage()


class HostSlot(Slot):
    """Bytes that the CPU can read."""

    def __init__(self, storage: Storage, origin: Origin, values: torch.Tensor, buffer: torch.Tensor | None) -> None:
        super().__init__(storage, origin, buffer)
        self.values, self._visible = values, values if self.is_readable else _placeholder()

    @property
    def address(self) -> int:
        return self._visible.data_ptr()


class ExtentSlot(Slot):
    """A GPU's memory at its own address, with host memory or nothing behind it."""

    def __init__(self, storage: Storage, origin: Origin, extent: Extent, offset: int) -> None:
        super().__init__(storage, origin, extent.backing if isinstance(extent.backing, Memory) else None)
        self.extent, self.offset = extent, offset

    @property
    def address(self) -> int:
        return self.extent.span.address + self.offset


class PagedSlot(HostSlot):
    """Host memory at its own address, with a file behind its whole pages."""

    allocation: Storage | None = None  # The allocator gets it back only when the file has gone from behind it.

    def __init__(self, storage: Storage, origin: Origin) -> None:
        super().__init__(storage, origin, storages.bytes_at(storage.data_ptr(), storage.nbytes(), HOST), None)
        self.pages = remapping.whole_pages(self.values)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.allocation is not None and not is_finalizing():
            remapping.clear(self.pages)


class _OnGpu:
    def __init__(self, owner: object, interface: dict[str, object]) -> None:
        self.owner, self.__cuda_array_interface__ = owner, interface


def _interface(address: int, nbytes: int) -> dict[str, object]:
    return {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}


def seen_from_gpu(pinned: torch.Tensor) -> torch.Tensor:
    """Return these pinned bytes as a tensor of this rank's GPU, which reads and writes them across the link."""
    return torch.as_tensor(_OnGpu(pinned, _interface(pinned.data_ptr(), len(pinned))), device=accelerator.device())


by_key: dict[int, weakref.ref[Slot]] = {}  # Only a `Change` adds to it.


def _placeholder() -> torch.Tensor:
    """Return one pinned byte.

    PyTorch wants an address that the GPU knows, even for a storage that nothing may read.
    """
    return torch.empty(1, dtype=torch.uint8, device=HOST, pin_memory=True)


def slot_of(storage: Storage) -> Slot | None:
    reference = by_key.get(storages.key_of(storage))
    return None if reference is None else reference()


def is_parked(tensor: torch.Tensor) -> bool:
    return bool(by_key) and pytorch.is_ordinary(tensor) and slot_of(tensor.untyped_storage()) is not None


def slots() -> list[Slot]:
    for key in [key for key, reference in by_key.items() if reference() is None]:
        del by_key[key]
    return [slot for reference in list(by_key.values()) if (slot := reference()) is not None]


def bytes_in(storage: Storage) -> torch.Tensor:
    """Return the storage's bytes, wherever they are."""
    if isinstance(slot := slot_of(storage), HostSlot) and not isinstance(slot, PagedSlot):
        return slot.values
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def by_extent(wanted: Iterable[Storage]) -> dict[Extent, Places]:
    """Return the extents in which some of these storages sleep, each with all of its storages in order."""
    found: dict[Extent, Places] = {slot.extent: {} for slot in map(slot_of, wanted) if isinstance(slot, ExtentSlot)}
    inside = (slot for slot in slots() if isinstance(slot, ExtentSlot) and slot.extent in found)
    for slot in sorted(inside, key=lambda each: each.offset):
        if (storage := references.revive(slot.storage)) is not None:
            found[slot.extent][storage] = slot.origin, slot.offset
    return found


def are_all_readable() -> bool:
    return all(slot.is_readable for slot in slots())
