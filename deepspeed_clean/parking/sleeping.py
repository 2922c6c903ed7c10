"""Putting models and their engines to sleep, and waking them. It knows no optimizer: it moves whole storages."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from .._compat import HOST, anatomy, fp8, nvme, pytorch, storages, training_state
from ..diagnose import owners
from ..diagnose.owners import Owned
from ..engines import State, registry
from ..errors import OptionError
from ..memory import available, caches, copying, host_buffer, parked
from ..memory.parked import Change, Home, Slot, Storage
from ..reports import ROLES, Role, format_bytes
from ..weights import zero3
from . import files, sleeper
from .movable import Homes

Moving = list[tuple[Storage, Home]]

_WORTH_A_NOTE = 2**20


class Sleeper(NamedTuple):
    """A model, its engines, and the roles that a call concerns."""

    model: nn.Module
    engines: Sequence[Any]
    roles: frozenset[Role]

    def storages(self) -> list[Owned]:
        return owners.storages_of([*(engine.module for engine in self.engines), self.model], self.engines)


class Outcome(NamedTuple):
    moved: Counter[Role]
    kept: Counter[Role]
    notes: list[str]


def sleep(sleepers: Sequence[Sleeper], folder: Path | None, timeout: float) -> Outcome:
    """The device must be idle."""
    homes, outcome = Homes(), Outcome(Counter(), Counter(), [])
    for each in sleepers:
        _check(each, homes, to_disk=folder is not None)
        _finish_transfers(each, timeout)
        for engine in each.engines if folder is not None else ():
            sleeper.idle_buffers(engine).clear()
    try:
        for engine in (engine for each in sleepers for engine in each.engines):
            # An autograd graph may have saved one of the slices, which would not follow its buffer.
            for storage in fp8.view_flat_buffers(anatomy.wrapper_of(engine), anatomy.trained_parameters(engine)):
                parked.give_own_copy(storage)
        plans = _plan(sleepers, homes, outcome, to_disk=folder is not None)
        with Change() as change:
            if folder is None:
                copying.copy(pair for job in zip(sleepers, plans, strict=True) for pair in _to_host(*job, change))
            else:
                _to_disk([moving for plan in plans for moving in plan.values()], folder, change)
            for each in sleepers:
                for engine in each.engines:
                    change.also(sleeper.setting_roles(engine, sleeper.roles_asleep(engine) | each.roles))
            change.commit()
    finally:
        _tidy(sleepers)
    caches.empty_device_cache()
    return outcome


def _check(each: Sleeper, homes: Homes, *, to_disk: bool) -> None:
    obstacles = [
        training_state.obstacle_to_moving(engine, homes.has_private_pools, to_disk) for engine in each.engines
    ]
    obstacles.append("a backward pass is running" if pytorch.is_backward_running() else None)
    if homes.has_private_pools and any(map(pytorch.has_cuda_graph, registry.modules_in(each.model))):
        obstacles.append("a captured CUDA graph has the addresses of its weights")
    if obstacle := next(filter(None, obstacles), None):
        raise OptionError(f"This engine cannot sleep: {obstacle}.")


def _finish_transfers(each: Sleeper, timeout: float) -> None:
    """Gloo and the NVMe library work on threads of their own, through raw addresses."""
    if any(anatomy.stage_of(engine) == 3 for engine in each.engines):
        modules = registry.modules_in(each.model)
        zero3.finish_prefetches(params := pytorch.parameters_of(modules), modules, timeout)
        nvme.finish_transfers(params)


def _plan(sleepers: Sequence[Sleeper], homes: Homes, outcome: Outcome, *, to_disk: bool) -> list[dict[Role, Moving]]:
    needed, seen, staying = _needed_by_others(sleepers), set[int](), Counter[str]()
    plans: list[dict[Role, Moving]] = [{} for _ in sleepers]
    for each, plan in zip(sleepers, plans, strict=True):
        uses_nvme = any(map(training_state.uses_nvme, each.engines))
        for owned in each.storages():
            storage, key = owned.storage, storages.key_of(owned.storage)
            slot = parked.slot_of(storage)
            is_there = (slot.is_on_disk or not to_disk) if slot else (storage.device == HOST and not to_disk)
            if is_there or key in seen or (slot and owned.role not in each.roles):
                continue
            seen.add(key)
            if owned.role not in each.roles:
                reason = ""
            elif key in needed:
                reason = "another engine, which is awake, uses it too"
            elif uses_nvme and storage.device == HOST:
                reason = "an engine with NVMe offload reads and writes its host memory in the background"
            elif (home := homes.of(owned)) is None:
                reason = "NumPy or another library has its address"
            else:
                plan.setdefault(owned.role, []).append((storage, home))
                outcome.moved[owned.role] += storage.nbytes()
                continue
            outcome.kept[owned.role] += storage.nbytes()
            staying[reason] += storage.nbytes()
    notes = (f"{format_bytes(size)} stays: {why}." for why, size in staying.items() if why and size >= _WORTH_A_NOTE)
    outcome.notes.extend(notes)
    return plans


def _needed_by_others(sleepers: Sequence[Sleeper]) -> set[int]:
    """The weights of engines that stay awake. The last of those that share a storage takes it along."""
    ours = {id(engine) for each in sleepers for engine in each.engines}
    others = [
        e for e in registry.find(State.RUNNING) if id(e) not in ours and "weights" not in sleeper.roles_asleep(e)
    ]
    return {storages.key_of(each.storage) for each in owners.storages_of([engine.module for engine in others], [])}


def _to_host(each: Sleeper, plan: dict[Role, Moving], change: Change) -> Iterator[copying.Pair]:
    """Each role has a buffer of its own, since each can wake by itself."""
    idle = sleeper.idle_buffers(each.engines[-1]) if each.engines else {}
    for role, moving in plan.items():
        needed = host_buffer.size_for(storage.nbytes() for storage, _ in moving)
        if role in idle and len(idle[role]) < needed:
            del idle[role]
        yield from change.park_in(idle.pop(role) if role in idle else parked.pinned_buffer(needed), moving)


def _to_disk(groups: list[Moving], folder: Path, change: Change) -> None:
    if not storages.CAN_FORBID_ACCESS and any(home.device != HOST for moving in groups for _, home in moving):
        raise OptionError("Parking GPU memory in a folder needs PyTorch 2.6 or later.")
    files.check_room(folder, host_buffer.size_for(storage.nbytes() for moving in groups for storage, _ in moving))
    for moving in groups:
        written = files.write(folder, [parked.bytes_in(storage) for storage, _ in moving])
        need = available.Need(sum(storage.nbytes() for storage, home in moving if home.device == HOST))
        for (storage, home), values in zip(moving, written, strict=True):
            slot = Slot(storage, home, values, None)
            slot.need = need
            change.park(storage, slot)


def wake(sleepers: Sequence[Sleeper], *, free_buffers: bool) -> None:
    """The device must be idle."""
    waking = [dict(_parked_in(each)) for each in sleepers]
    moving = dict.fromkeys(storage for found in waking for storage in found)
    parked.check_room_at_home(moving)
    try:
        with Change() as change:
            copying.copy(change.bring_home(moving))
            for each in sleepers:
                for engine in filter(sleeper.roles_asleep, each.engines):
                    change.also(sleeper.setting_roles(engine, sleeper.roles_asleep(engine) - each.roles))
            change.commit()
    finally:
        _tidy(sleepers)
    in_use = {id(slot.buffer) for slot in parked.slots()}
    for each, found in zip(sleepers, waking, strict=True):
        for engine in each.engines[-1:]:
            idle = sleeper.idle_buffers(engine)
            emptied = ((role, buffer) for role, buffer in found.values() if buffer is not None)
            for role, buffer in sorted(emptied, key=lambda entry: len(entry[1])):
                if id(buffer) not in in_use and len(buffer) > len(idle.get(role, ())):
                    idle[role] = buffer
                    in_use.add(id(buffer))
            if free_buffers:
                idle.clear()


def _parked_in(each: Sleeper) -> Iterator[tuple[Storage, tuple[Role, torch.Tensor | None]]]:
    for owned in each.storages():
        if (slot := parked.slot_of(owned.storage)) is not None and owned.role in each.roles:
            yield owned.storage, (slot.home.role, slot.buffer)


def _tidy(sleepers: Sequence[Sleeper]) -> None:
    for each in sleepers:
        for engine in each.engines:
            sleeper.forget_if_awake(engine)
            if "weights" not in sleeper.roles_asleep(engine):
                fp8.slice_again(anatomy.trained_parameters(engine))


def with_companions(roles: Collection[Role]) -> frozenset[Role]:
    """The copies that ZeRO-3 has gathered go wherever the weights go."""
    return frozenset(role for role in ROLES if role in roles or (role == "gathered_parameters" and "weights" in roles))
