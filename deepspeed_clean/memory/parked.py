"""Storages whose bytes are away: in a host buffer, or in a file.

A parked storage points at its slot, and owns it, so its tensors keep their values whatever becomes of their engine.
A GPU reads a host buffer across the link, and a CPU reads a file through a mapping. A GPU cannot read a file, so there
each access raises. Storages keep their addresses: a GPU's lie in an extent, and in host memory the file takes the
place of their pages. Only a plain `HostSlot`, for those who have switched that off, has an address of its own.
"""

import abc
import sys
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from .._compat import HOST, accelerator, cuda_allocator, pytorch, references, storages
from .._compat.pytorch.storages import BuiltinCall
from ..distributed import streams
from ..errors import DoesNotFitError
from ..reports import Role, format_bytes
from . import available, capacity, copying, extents, host_buffer, native, pages, remapping
from .extents import Backing, Extent, Memory
from .layout import Span

Storage = torch.UntypedStorage
Buffer = torch.Tensor | Memory

_ON_DISK = "This tensor is asleep in a file, where the GPU cannot read it. Call deepspeed_clean.wake() first."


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
        super().__init__(storage, origin, remapping.bytes_at(storage.data_ptr(), storage.nbytes()), None)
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


_slots: dict[int, weakref.ref[Slot]] = {}


def _placeholder() -> torch.Tensor:
    """Return one pinned byte.

    PyTorch wants an address that the GPU knows, even for a storage that nothing may read.
    """
    return torch.empty(1, dtype=torch.uint8, device=HOST, pin_memory=True)


def pinned_buffer(nbytes: int) -> torch.Tensor:
    if not host_buffer.is_pinned(buffer := host_buffer.allocate(nbytes)):
        del buffer
        try:
            return torch.empty(nbytes, dtype=torch.uint8, device=HOST, pin_memory=True)
        except RuntimeError as error:
            raise DoesNotFitError(f"The driver refuses to pin {format_bytes(nbytes)} of host memory.") from error
    return buffer


def slot_of(storage: Storage) -> Slot | None:
    reference = _slots.get(storages.key_of(storage))
    return None if reference is None else reference()


def is_parked(tensor: torch.Tensor) -> bool:
    return bool(_slots) and pytorch.is_ordinary(tensor) and slot_of(tensor.untyped_storage()) is not None


def slots() -> list[Slot]:
    for key in [key for key, reference in _slots.items() if reference() is None]:
        del _slots[key]
    return [slot for reference in list(_slots.values()) if (slot := reference()) is not None]


def bytes_in(storage: Storage) -> torch.Tensor:
    """Return the storage's bytes, wherever they are."""
    if isinstance(slot := slot_of(storage), HostSlot) and not isinstance(slot, PagedSlot):
        return slot.values
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Change:
    """Moves that take place together or not at all. Until `commit`, they only fill memory that nothing else sees."""

    def __init__(self) -> None:
        self._actions: list[BuiltinCall] = []
        self._held: list[Storage | remapping.Pages] = []
        self._runs_python = False

    def also(self, action: BuiltinCall) -> None:
        self._actions.append(action)

    def then(self, action: Callable[[], object]) -> None:
        """Add an action that is not a built-in call."""
        self._runs_python = True
        self.also(partial(action))

    def swap(self, storage: Storage, other: Storage) -> None:
        self._held += storage, other
        self.also(storages.swapping(storage, other, None if storages.CAN_SWAP else native.storage_swapper()))

    def remap(self, target: torch.Tensor, replacement: remapping.Pages) -> None:
        self._held.append(replacement)
        self.also(replacement.replacing(target))

    def park(self, storage: Storage, slot: Slot) -> None:
        self.swap(storage, stand_in := slot.as_storage())
        if isinstance(slot, PagedSlot):
            self.also(partial(setattr, slot, "allocation", stand_in))
        self.also(partial(_slots.__setitem__, storages.key_of(storage), weakref.ref(slot)))
        if not slot.is_readable:
            self.also(storages.forbidding_access(storage, _ON_DISK))

    def park_in(self, buffer: torch.Tensor, moving: Sequence[tuple[Storage, Origin]]) -> Iterable[copying.Pair]:
        """Plan moves into a pinned buffer, and yield the copies to make before `commit`."""
        places = host_buffer.slots_in(buffer, [storage.nbytes() for storage, _ in moving])
        for (storage, origin), values in zip(moving, places, strict=True):
            yield values, bytes_in(storage)
            self.park(storage, HostSlot(storage, origin, values, buffer))

    def unpark(self, moving: Iterable[Storage]) -> Iterable[copying.Pair]:
        """Plan the moves back, and yield the copies to make before `commit`."""
        self._wake_extents(by_extent(moving := list(moving)))
        for storage in moving:
            if not isinstance(slot := slot_of(storage), HostSlot):
                continue
            if isinstance(slot, PagedSlot) and slot.allocation is not None:
                if nbytes := len(slot.pages):
                    self.remap(slot.pages, memory := remapping.Pages(nbytes))
                    yield remapping.bytes_at(memory.address, nbytes), slot.pages
                self.swap(storage, slot.allocation)
                self.also(partial(setattr, slot, "allocation", None))
                if slot.origin.is_pinned:
                    self.then(partial(host_buffer.pin_again, slot.address))
            else:
                yield (fresh := _allocate(slot.origin, storage.nbytes())), slot.values
                self.swap(storage, fresh.untyped_storage())
            self.also(partial(_slots.pop, storages.key_of(storage)))

    def _wake_extents(self, waking: Mapping[Extent, Places]) -> None:
        """Start the copies to new device memory, and have the allocator make the blocks meanwhile."""
        if not waking:
            return
        accelerator.empty_cache()  # The driver cannot use what the allocator has cached.
        for extent in extents.in_copying_order(waking):
            self.then(extent.start_waking())

        def allocate() -> None:
            with cuda_allocator.default_settings():
                for extent, places in waking.items():
                    blocks = [Span(extent.span.address + at, each.nbytes()) for each, (_, at) in places.items()]
                    deque(map(self.swap, places, extent.allocate(blocks)), maxlen=0)
                    for storage in places:
                        self.also(partial(_slots.pop, storages.key_of(storage)))

        streams.uninterrupted(allocate)

    def commit(self) -> None:
        """Make all the moves. Python handles Ctrl-C only between bytecodes, and this loop runs none of its own."""
        run: BuiltinCall = partial(deque, map(partial.__call__, self._actions), maxlen=0)  # type: ignore[arg-type]
        streams.uninterrupted(run) if self._runs_python else run()

    def __enter__(self) -> "Change":
        return self

    def __exit__(self, *error: object) -> None:
        """Free what the storages had before a commit, or what they were to get."""
        self._actions.clear()
        self._held.clear()


def _allocate(origin: Origin, nbytes: int) -> torch.Tensor:
    if origin.is_pinned and nbytes >= pages.HUGE_PAGE:
        return pinned_buffer(nbytes)
    with cuda_allocator.on_stream(origin.stream, origin.device):
        return torch.empty(nbytes, dtype=torch.uint8, device=origin.device, pin_memory=origin.is_pinned)


def by_extent(wanted: Iterable[Storage]) -> dict[Extent, Places]:
    """Return the extents in which some of these storages sleep, each with all of its storages in order."""
    found: dict[Extent, Places] = {slot.extent: {} for slot in map(slot_of, wanted) if isinstance(slot, ExtentSlot)}
    inside = (slot for slot in slots() if isinstance(slot, ExtentSlot) and slot.extent in found)
    for slot in sorted(inside, key=lambda each: each.offset):
        if (storage := references.revive(slot.storage)) is not None:
            found[slot.extent][storage] = slot.origin, slot.offset
    return found


def park_extent(extent: Extent, places: Places, backing: Backing) -> None:
    """Make an extent's storages sleep in these bytes, and free what they had."""
    extent.backing = backing
    with Change() as change:
        for storage, (origin, offset) in places.items():
            change.park(storage, ExtentSlot(storage, origin, extent, offset))
        change.commit()


def check_room_to_unpark(moving: Iterable[Storage]) -> None:
    found, needed = list(filter(None, map(slot_of, moving))), Counter[torch.device]()
    for slot in found:
        needed[slot.origin.device] += 0 if isinstance(slot, ExtentSlot) else slot.nbytes
    for extent in {slot.extent for slot in found if isinstance(slot, ExtentSlot)}:
        needed[extent.device] += extent.span.nbytes
    capacity.require("Waking", capacity.demand(needed, others="waking"))
    for need in filter(None, (slot.need for slot in found)):
        need.withdraw()  # From now on the other ranks see the memory being taken, and would count it twice.


def give_own_copy(storage: Storage) -> None:
    """Make a storage that is a slice of another independent of that one."""
    with Change() as change:
        change.swap(storage, storage.clone())
        change.commit()


def unpark(moving: Iterable[Storage]) -> None:
    if moving := list(filter(slot_of, moving)):
        check_room_to_unpark(moving)
        with Change() as change:
            copying.copy(change.unpark(moving))
            change.commit()


def are_all_readable() -> bool:
    return all(slot.is_readable for slot in slots())


def make_readable(wanted: Iterable[Storage]) -> None:
    """Move what a GPU has parked in a file to a host buffer."""
    unreadable = {each: slot for each in wanted if (slot := slot_of(each)) and not slot.is_readable}
    asleep = by_extent(unreadable)

    def read(extent: Extent, memory: Memory) -> None:
        extent.back_with(memory)
        extent.fill()
        park_extent(extent, asleep[extent], memory)

    with Change() as change:
        for extent, memory in zip(asleep, extents.on_host(list(asleep)), strict=True):
            change.then(partial(read, extent, memory))
        if moving := [(each, slot.origin) for each, slot in unreadable.items() if not isinstance(slot, ExtentSlot)]:
            buffer = pinned_buffer(host_buffer.size_for(storage.nbytes() for storage, _ in moving))
            copying.copy(change.park_in(buffer, moving))
        change.commit()
