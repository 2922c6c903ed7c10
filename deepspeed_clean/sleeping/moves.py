"""Putting models and their engines to sleep, and waking them. It knows no optimizer: it moves whole storages."""

import bisect
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from .._compat import HOST, cuda_allocator, features, fp8, nvme, pytorch, storages
from ..engine import registry
from ..engine.inventory import Entry, Inventory
from ..engine.model import Model
from ..engine.view import Engine, State, modules_in
from ..errors import OptionError
from ..memory import available, caches, copying, host_buffer, parked
from ..memory.parked import Change, Origin, PagedSlot, Slot, Storage
from ..reports import Role, format_bytes
from ..shards import zero3
from . import files, guard

Moving = list[tuple[Storage, Origin]]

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


class Outcome(NamedTuple):
    moved: Counter[Role]
    kept: Counter[Role]
    notes: list[str]


class _Origins:
    """The CUDA allocator's segments at one moment."""

    def __init__(self) -> None:
        is_known = torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "native"
        self._segments = sorted(cuda_allocator.snapshot() if is_known else [], key=lambda each: each["address"])
        self._starts = [segment["address"] for segment in self._segments]

    def _segment_at(self, address: int) -> cuda_allocator.RawSegment | None:
        index = bisect.bisect(self._starts, address) - 1
        is_inside = index >= 0 and address < self._starts[index] + self._segments[index]["total_size"]
        return self._segments[index] if is_inside else None

    def of(self, entry: Entry, storage: torch.UntypedStorage) -> Origin | None:
        """Return where a storage must come back to, or None if NumPy or another library has its address."""
        if (slot := parked.slot_of(storage)) is not None:
            return slot.origin
        if storage.device.type not in ("cpu", "cuda"):
            raise OptionError(f"Sleep needs a CUDA device or a CPU, and {entry.name} is on {storage.device}.")
        is_received = storage.device != HOST and not storage.resizable() and cuda_allocator.has_shared_memory()
        if is_received or storages.was_sent_to_another_process(storage):
            raise OptionError(f"The memory of {entry.name} is shared with another process, so it cannot move.")
        if not (storage.resizable() or host_buffer.owns(storage.data_ptr())):
            return None
        if storage.device == HOST:
            return Origin(entry.role, HOST, None, parked.bytes_in(storage).is_pinned())
        if (segment := self._segment_at(storage.data_ptr())) is not None and caches.is_private(segment):
            raise OptionError(f"The memory of {entry.name} belongs to a captured CUDA graph or a MemPool.")
        return Origin(entry.role, storage.device, None if segment is None else segment["stream"], False)


def sleep(sleepers: Sequence[Sleeper], folder: Path | None, timeout: float) -> Outcome:
    """Move the sleepers' storages, all or none. The device must be idle."""
    origins, outcome = _Origins(), Outcome(Counter(), Counter(), [])
    for each in sleepers:
        _finish_transfers(each, timeout)
        for engine in each.engines if folder is not None else ():
            engine.bookkeeping.idle_buffers.clear()
    try:
        for engine in (engine for each in sleepers for engine in each.engines):
            # An autograd graph may have saved one of the slices, which would not follow its buffer.
            for storage in engine.view_flat_buffers(engine.mastered_params):
                parked.give_own_copy(storage)
        plans = _plan(sleepers, origins, outcome, to_disk=folder is not None)
        with Change() as change:
            if folder is None:
                copying.copy(pair for job in zip(sleepers, plans, strict=True) for pair in _to_host(*job, change))
            else:
                _to_disk([moving for plan in plans for moving in plan.values()], folder, change)
            for each in sleepers:
                for engine in each.engines:
                    change.also(guard.setting_roles(engine, engine.roles_asleep | each.roles))
            change.commit()
    finally:
        _tidy(sleepers)
    caches.empty_device_cache()
    return outcome


def _finish_transfers(each: Sleeper, timeout: float) -> None:
    """Wait for gloo and the NVMe library, which work on threads of their own, through raw addresses."""
    if any(engine.stage == 3 for engine in each.engines):
        modules = modules_in(each.model.outermost)
        zero3.finish_prefetches(params := pytorch.parameters_of(modules), modules, timeout)
        nvme.finish_transfers(params)


def _plan(
    sleepers: Sequence[Sleeper], origins: _Origins, outcome: Outcome, *, to_disk: bool
) -> list[dict[Role, Moving]]:
    needed, seen, staying = _needed_by_others(sleepers), set[int](), Counter[str]()
    plans: list[dict[Role, Moving]] = [{} for _ in sleepers]
    for each, plan in zip(sleepers, plans, strict=True):
        uses_nvme = any(features.uses_nvme(engine.raw) for engine in each.engines)
        for entry, storage in each.storages():
            key, slot = storages.key_of(storage), parked.slot_of(storage)
            is_there = (slot.is_on_disk or not to_disk) if slot else (storage.device == HOST and not to_disk)
            if is_there or key in seen or (slot and entry.role not in each.roles):
                continue
            seen.add(key)
            if entry.role not in each.roles:
                reason = ""
            elif key in needed:
                reason = "another engine, which is awake, uses it too"
            elif uses_nvme and storage.device == HOST:
                reason = "an engine with NVMe offload reads and writes its host memory in the background"
            elif (origin := origins.of(entry, storage)) is None:
                reason = "NumPy or another library has its address"
            else:
                plan.setdefault(entry.role, []).append((storage, origin))
                outcome.moved[entry.role] += storage.nbytes()
                continue
            outcome.kept[entry.role] += storage.nbytes()
            staying[reason] += storage.nbytes()
    notes = (f"{format_bytes(size)} stays: {why}." for why, size in staying.items() if why and size >= _WORTH_A_NOTE)
    outcome.notes.extend(notes)
    return plans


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
        if role in idle and len(idle[role]) < needed:
            del idle[role]
        yield from change.park_in(idle.pop(role) if role in idle else parked.pinned_buffer(needed), moving)


def _to_disk(groups: list[Moving], folder: Path, change: Change) -> None:
    if not storages.CAN_FORBID_ACCESS and any(origin.device != HOST for moving in groups for _, origin in moving):
        raise OptionError("Parking GPU memory in a folder needs PyTorch 2.6 or later.")
    files.prepare(folder, host_buffer.size_for(storage.nbytes() for moving in groups for storage, _ in moving))
    for moving in groups:
        paged = {storage: PagedSlot(storage, origin) for storage, origin in moving if origin.is_pageable}
        if targets := [slot.pages for slot in paged.values() if len(slot.pages)]:
            for target, replacement in zip(targets, files.write_pages(folder, targets), strict=True):
                change.remap(target, replacement)
        slots: dict[Storage, Slot] = {**paged}
        if others := [(storage, origin) for storage, origin in moving if storage not in paged]:
            written = files.write(folder, [parked.bytes_in(storage) for storage, _ in others])
            for (storage, origin), values in zip(others, written, strict=True):
                slots[storage] = Slot(storage, origin, values, None)
        need = available.Need(sum(storage.nbytes() for storage, origin in moving if origin.device == HOST))
        for storage, slot in slots.items():
            slot.need = need
            change.park(storage, slot)


def wake(sleepers: Sequence[Sleeper], *, free_buffers: bool) -> None:
    """Bring the sleepers' storages back, all or none. The device must be idle."""
    waking = [dict(_parked_in(each)) for each in sleepers]
    moving = dict.fromkeys(storage for found in waking for storage in found)
    parked.check_room_to_unpark(moving)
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
            emptied = ((role, buffer) for role, buffer in found.values() if buffer is not None)
            for role, buffer in sorted(emptied, key=lambda entry: len(entry[1])):
                if id(buffer) not in in_use and len(buffer) > len(idle.get(role, ())):
                    idle[role] = buffer
                    in_use.add(id(buffer))
            if free_buffers:
                idle.clear()


def _parked_in(each: Sleeper) -> Iterator[tuple[Storage, tuple[Role, torch.Tensor | None]]]:
    for entry, storage in each.storages():
        if (slot := parked.slot_of(storage)) is not None and entry.role in each.roles:
            yield storage, (slot.origin.role, slot.buffer)


def _tidy(sleepers: Sequence[Sleeper]) -> None:
    for each in sleepers:
        for engine in each.engines:
            guard.forget_if_awake(engine)
            if "weights" not in engine.roles_asleep:
                fp8.slice_again(engine.mastered_params)
