"""Parking storages and bringing them back, all or none."""

import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import torch

from .._compat import HOST, accelerator, cuda_allocator, storages
from .._compat.pytorch.storages import BuiltinCall
from ..distributed import streams
from ..errors import DoesNotFitError
from ..reports import format_bytes
from . import capacity, copying, extents, host_buffer, native, pages, parked, remapping
from .extents import Backing, Extent, Memory
from .layout import Span
from .parked import ExtentSlot, HostSlot, Origin, PagedSlot, Places, Slot, Storage, by_extent, bytes_in, slot_of

_ON_DISK = "This tensor is asleep in a file, where the GPU cannot read it. Call deepspeed_clean.wake() first."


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
        self.also(partial(parked.by_key.__setitem__, storages.key_of(storage), weakref.ref(slot)))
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
                    yield storages.bytes_at(memory.address, nbytes, HOST), slot.pages
                self.swap(storage, slot.allocation)
                self.also(partial(setattr, slot, "allocation", None))
                if slot.origin.is_pinned:
                    self.then(partial(host_buffer.pin_again, slot.address))
            else:
                yield (fresh := _allocate(slot.origin, storage.nbytes())), slot.values
                self.swap(storage, fresh.untyped_storage())
            self.also(partial(parked.by_key.pop, storages.key_of(storage)))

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
                        self.also(partial(parked.by_key.pop, storages.key_of(storage)))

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


def pinned_buffer(nbytes: int) -> torch.Tensor:
    if not host_buffer.is_pinned(buffer := host_buffer.allocate(nbytes)):
        del buffer
        try:
            return torch.empty(nbytes, dtype=torch.uint8, device=HOST, pin_memory=True)
        except RuntimeError as error:
            raise DoesNotFitError(f"The driver refuses to pin {format_bytes(nbytes)} of host memory.") from error
    return buffer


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
