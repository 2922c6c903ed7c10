"""Putting models and their engines to sleep, and waking them. It knows no optimizer: it moves whole storages."""

import bisect
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from .._compat import HOST, accelerator, cuda_allocator, features, fp8, nvme, pytorch, storages
from ..engine import registry
from ..engine.inventory import Entry, Inventory
from ..engine.model import Model
from ..engine.view import Engine, State, modules_in
from ..errors import OptionError
from ..memory import available, caches, copying, extents, host_buffer, parked, parking
from ..memory.parked import Buffer, ExtentSlot, HostSlot, Origin, PagedSlot, Slot, Storage
from ..memory.parking import Change
from ..reports import Role, format_bytes
from ..shards import zero3
from . import addresses, files, guard
from .addresses import Moving

_WORTH_A_NOTE = 2**20


class Sleeper(NamedTuple):
    """A model, and the roles that a call concerns."""

    model: Model
    roles: frozenset[Role]

    @property
    def engines(self) -> list[Engine]:
        return [engine for engine in self.model.engines if engine.state in (State.RUNNING, State.STOPPED)]

    def storages(self) -> Iterator[tuple[Entry, Storage]]:
        return Inventory([self.model.given], self.engines).storages()


@dataclass
class Outcome:
    moved: Counter[Role] = field(default_factory=Counter)
    kept: Counter[Role] = field(default_factory=Counter)
    reasons: Counter[str] = field(default_factory=Counter)  # The bytes that stay for each.
    warnings: list[str] = field(default_factory=list)

    def keep(self, role: Role, storage: Storage, reason: str) -> None:
        self.kept[role] += storage.nbytes()
        self.reasons[reason] += storage.nbytes()

    @property
    def notes(self) -> tuple[str, ...]:
        worth = ((why, size) for why, size in self.reasons.items() if why and size >= _WORTH_A_NOTE)
        return (*(f"{format_bytes(size)} stays: {why}." for why, size in worth), *self.warnings)


class _Origins:
    """The CUDA allocator's segments at one moment."""

    def __init__(self) -> None:
        is_known = torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "native"
        self.segments = sorted(cuda_allocator.snapshot() if is_known else [], key=lambda each: each["address"])
        caches.own_pools.intersection_update(tuple(segment["segment_pool_id"]) for segment in self.segments)
        self._starts = [segment["address"] for segment in self.segments]

    def _segment_at(self, address: int) -> cuda_allocator.RawSegment | None:
        index = bisect.bisect(self._starts, address) - 1
        is_inside = index >= 0 and address < self._starts[index] + self.segments[index]["total_size"]
        return self.segments[index] if is_inside else None

    def of(self, entry: Entry, storage: torch.UntypedStorage) -> Origin | str:
        """Return where a storage must come back to, or why it stays."""
        if (slot := parked.slot_of(storage)) is not None:
            return slot.origin
        if storage.device.type not in ("cpu", "cuda"):
            raise OptionError(f"Sleep needs a CUDA device or a CPU, and {entry.name} is on {storage.device}.")
        is_received = storage.device != HOST and not storage.resizable() and cuda_allocator.has_shared_memory()
        if is_received or storages.was_sent_to_another_process(storage):
            raise OptionError(f"The memory of {entry.name} is shared with another process, so it cannot move.")
        if not (storage.resizable() or host_buffer.owns(storage.data_ptr())):
            return "NumPy or another library has its address"
        if storage.device == HOST:
            is_pinned = parked.bytes_in(storage).is_pinned()
            if is_pinned and storage.resizable() and extents.are_wanted():
                return "PyTorch has pinned it, and cannot unpin it at its address. With patch(), large buffers move"
            return Origin(entry.role, HOST, None, is_pinned)
        if (segment := self._segment_at(storage.data_ptr())) is not None and caches.is_private(segment):
            if extents.are_wanted():
                return "it belongs to a captured CUDA graph or a MemPool"
            raise OptionError(f"The memory of {entry.name} belongs to a captured CUDA graph or a MemPool.")
        return Origin(entry.role, storage.device, None if segment is None else segment["stream"], False)


def sleep(sleepers: Sequence[Sleeper], folder: Path | None, timeout: float) -> Outcome:
    """Move the sleepers' storages, all or none. The device must be idle."""
    outcome = Outcome()
    for each in sleepers:
        _finish_transfers(each, timeout)
        for engine in each.engines if folder is not None else ():
            engine.bookkeeping.idle_buffers.clear()
    try:
        for engine in (engine for each in sleepers for engine in each.engines):
            slices = engine.view_flat_buffers(engine.mastered_params)
            # An autograd graph may have saved one of the slices, which would not follow its buffer to a new address.
            for storage in () if extents.are_wanted() else slices:
                parking.give_own_copy(storage)
        caches.empty_device_cache()  # A cuBLAS workspace would keep its segment.
        plans, in_extents = _plan(sleepers, outcome, to_disk=folder is not None)
        with Change() as change:
            for each in sleepers:
                for engine in each.engines:
                    change.also(guard.setting_roles(engine, engine.roles_asleep | each.roles))
            if folder is None:
                in_extents.to_host([e.bookkeeping.idle_buffers for each in sleepers for e in each.engines], change)
                copying.copy(pair for job in zip(sleepers, plans, strict=True) for pair in _to_host(*job, change))
            else:
                _to_disk([moving for plan in plans for moving in plan.values()], in_extents, folder, change)
            change.commit()
    finally:
        _tidy(sleepers)
    accelerator.empty_cache()
    outcome.reasons["the driver would not reserve its addresses"] += in_extents.resident_bytes
    outcome.warnings += in_extents.warnings
    return outcome


def _finish_transfers(each: Sleeper, timeout: float) -> None:
    """Wait for gloo and the NVMe library, which work on threads of their own, through raw addresses."""
    if any(engine.stage == 3 for engine in each.engines):
        modules = modules_in(each.model.outermost)
        zero3.finish_prefetches(params := pytorch.parameters_of(modules), modules, timeout)
        nvme.finish_transfers(params)


def _plan(
    sleepers: Sequence[Sleeper], outcome: Outcome, *, to_disk: bool
) -> tuple[list[dict[Role, Moving]], addresses.Plan]:
    """Return what moves storage by storage, for each sleeper, and what moves in extents."""
    origins, needed, seen = _Origins(), _needed_by_others(sleepers), set[int]()
    plans: list[dict[Role, Moving]] = [{} for _ in sleepers]
    on_gpus: Moving = []
    for each, plan in zip(sleepers, plans, strict=True):
        uses_nvme = any(features.uses_nvme(engine.raw) for engine in each.engines)
        for entry, storage in each.storages():
            key, slot = storages.key_of(storage), parked.slot_of(storage)
            is_there = (slot.is_on_disk or not to_disk) if slot else (storage.device == HOST and not to_disk)
            if is_there or key in seen or (slot and entry.role not in each.roles):
                continue
            seen.add(key)
            if entry.role not in each.roles:
                outcome.keep(entry.role, storage, "")
            elif key in needed:
                outcome.keep(entry.role, storage, "another engine, which is awake, uses it too")
            elif uses_nvme and storage.device == HOST:
                reason = "an engine with NVMe offload reads and writes its host memory in the background"
                outcome.keep(entry.role, storage, reason)
            elif isinstance(origin := origins.of(entry, storage), str):
                outcome.keep(entry.role, storage, origin)
            else:
                is_in_extent = isinstance(slot, ExtentSlot) if slot else origin.device != HOST and extents.are_wanted()
                (on_gpus if is_in_extent else plan.setdefault(entry.role, [])).append((storage, origin))
                outcome.moved[origin.role] += storage.nbytes()
    in_extents = addresses.Plan(origins.segments, on_gpus)
    for storage, origin in on_gpus:
        if storage in in_extents.staying:
            outcome.moved[origin.role] -= storage.nbytes()
            outcome.keep(origin.role, storage, in_extents.staying[storage])
    return plans, in_extents


def _needed_by_others(sleepers: Sequence[Sleeper]) -> set[int]:
    """Return the weights of engines that stay awake. The last of those that share a storage takes it along."""
    ours = {engine for each in sleepers for engine in each.engines}
    running = registry.find(State.RUNNING)
    awake = [engine.model for engine in running if engine not in ours and "weights" not in engine.roles_asleep]
    return {storages.key_of(storage) for _, storage in Inventory(awake).storages()}


def _to_host(each: Sleeper, plan: dict[Role, Moving], change: Change) -> Iterator[copying.Pair]:
    """Plan the moves to the host. Each role has a buffer of its own, since each can wake by itself."""
    idle = each.engines[-1].bookkeeping.idle_buffers if each.engines else {}
    for role, moving in plan.items():
        needed = host_buffer.size_for(storage.nbytes() for storage, _ in moving)
        if not isinstance(buffer := idle.pop(role, None), torch.Tensor) or len(buffer) < needed:
            del buffer  # Before a larger one is pinned.
            buffer = parking.pinned_buffer(needed)
        yield from change.park_in(buffer, moving)


def _to_disk(groups: list[Moving], in_extents: addresses.Plan, folder: Path, change: Change) -> None:
    if not storages.CAN_FORBID_ACCESS and any(origin.device != HOST for moving in groups for _, origin in moving):
        raise OptionError("Parking GPU memory in a folder needs PyTorch 2.6 or later.")
    sizes = (storage.nbytes() for moving in groups for storage, _ in moving)
    files.prepare(folder, host_buffer.size_for(sizes) + in_extents.nbytes)
    in_extents.to_disk(folder, change)
    for moving in groups:
        paged = {
            storage: PagedSlot(storage, origin) for storage, origin in moving if _keeps_its_pages(storage, origin)
        }
        for address in (each.address for each in paged.values() if each.origin.is_pinned):
            change.then(partial(host_buffer.unpin, address))
        if targets := [slot.pages for slot in paged.values() if len(slot.pages)]:
            for target, replacement in zip(targets, files.write_pages(folder, targets), strict=True):
                change.remap(target, replacement)
        slots: dict[Storage, Slot] = {**paged}
        if others := [(storage, origin) for storage, origin in moving if storage not in paged]:
            written = files.write(folder, [parked.bytes_in(storage) for storage, _ in others])
            for (storage, origin), values in zip(others, written, strict=True):
                slots[storage] = HostSlot(storage, origin, values, None)
        need = available.Need(sum(storage.nbytes() for storage, origin in moving if origin.device == HOST))
        for storage, slot in slots.items():
            slot.need = need
            change.park(storage, slot)


def _keeps_its_pages(storage: Storage, origin: Origin) -> bool:
    return origin.device == HOST and (not origin.is_pinned or host_buffer.owns(storage.data_ptr()))


def wake(sleepers: Sequence[Sleeper], *, free_buffers: bool) -> None:
    """Bring the sleepers' storages back, all or none. The device must be idle."""
    waking = [dict(_parked_in(each)) for each in sleepers]
    moving = dict.fromkeys(storage for found in waking for storage in found)
    parking.check_room_to_unpark(moving)
    try:
        with Change() as change:
            copying.copy(change.unpark(moving))
            for each in sleepers:
                for engine in (engine for engine in each.engines if engine.roles_asleep):
                    change.also(guard.setting_roles(engine, engine.roles_asleep - each.roles))
            change.commit()
    finally:
        _tidy(sleepers)
    in_use = {id(slot.buffer) for slot in parked.slots()}
    for each, found in zip(sleepers, waking, strict=True):
        for engine in each.engines[-1:]:
            idle = engine.bookkeeping.idle_buffers
            emptied = ((key, buffer) for key, buffer in found.values() if buffer is not None)
            for key, buffer in sorted(emptied, key=lambda entry: len(entry[1])):
                if id(buffer) not in in_use and len(buffer) > len(idle.get(key, ())):
                    idle[key] = buffer
                    in_use.add(id(buffer))
            if free_buffers:
                idle.clear()


def roles_asleep(model: Model) -> set[Role]:
    if model.engines:
        return {role for engine in model.engines for role in engine.roles_asleep}
    return {entry.role for entry, storage in Inventory([model.given]).storages() if parked.slot_of(storage)}


def _parked_in(each: Sleeper) -> Iterator[tuple[Storage, tuple[Role | int, Buffer | None]]]:
    for entry, storage in each.storages():
        if (slot := parked.slot_of(storage)) is not None and entry.role in each.roles:
            key = slot.extent.span.address if isinstance(slot, ExtentSlot) else slot.origin.role
            yield storage, (key, slot.buffer)


def _tidy(sleepers: Sequence[Sleeper]) -> None:
    for each in sleepers:
        for engine in each.engines:
            guard.forget_if_awake(engine)
            if "weights" not in engine.roles_asleep:
                fp8.slice_again(engine.mastered_params)
