"""Whether the weights will fit where they are going."""

import socket
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Literal, TypedDict

import torch
from torch import nn

from .._compat import HOST, accelerator, partitions, roles
from ..memory import available, caches, parked
from ..memory.inventory import Inventory, total_bytes
from ..ranks import hosts
from ..reports import format_bytes
from ..weights.gather import Sources
from .target import Target

Side = Literal["host", "device"]
Sizes = dict[Side, int]


class Demand(TypedDict):
    """One rank's needs, in bytes."""

    needed: Sizes
    freed: Sizes  # What teardown frees before it needs anything.
    room: Sizes  # What this process alone may take.
    device: str
    machine: str
    hostname: str
    limits: dict[str, tuple[int, int]]  # For each limit on host memory, the room, and the ranks that share it.


def _side(device: torch.device | None) -> Side:
    return "host" if device in (None, HOST) else "device"


def for_whole_weights(
    target: Target, tensors: Iterable[torch.Tensor], sources: Sources, destination: torch.device, master: bool
) -> Sizes:
    """The size of those of the tensors that are not yet whole, of the right dtype and at the destination."""
    needed: Sizes = {"host": 0, "device": 0}
    for tensor in tensors:
        source = sources.get(tensor) if isinstance(tensor, nn.Parameter) else None
        now = source or tensor
        itemsize = 4 if master and target.can_widen(tensor) else now.dtype.itemsize
        is_away = now.device != destination or parked.is_parked(partitions.stored(tensor))
        if (source and source.ranks > 1) or is_away or now.dtype.itemsize != itemsize:
            needed[_side(destination)] += now.shape.numel() * itemsize
    return needed


def for_wider_shards(target: Target, sources: Sources) -> Sizes:
    """What `master=True` adds to a model that stays sharded. A master in memory becomes the shard as it lies."""
    needed: Sizes = {"host": 0, "device": 0}
    for tensor in filter(target.can_widen, (*target.params, *target.buffers)):
        source = sources.get(tensor) if isinstance(tensor, nn.Parameter) else None
        if source is None:
            needed[_side(tensor.device)] += 4 * tensor.numel()
        elif source.dtype != torch.float32:
            needed[_side(source.device)] += 4 * source.part_numel
    return needed


def demand(needed: Sizes, freed: Sizes | None = None, *, outsiders: bool = False) -> Demand:
    """With `outsiders`, the ranks on this machine that send no demand are counted, wherever that could matter."""
    limits = available.host_limits() if needed["host"] else {}
    most = needed["host"] * hosts.world_size() if outsiders else 0
    return Demand(
        needed=needed,
        freed=freed or {"host": 0, "device": 0},
        room={"host": available.in_address_space(), "device": available.on_device(accelerator.device())},
        device=str(accelerator.device()),
        machine=hosts.identity(),
        hostname=socket.gethostname(),
        limits={name: (left, available.ranks_under(name) if most > left else 1) for name, left in limits.items()},
    )


def freed_first(target: Target, sources: Sources, inventory: Inventory) -> Sizes:
    kept = [
        *map(partitions.stored, target.params),
        *(source.read() for source in sources.values() if source.device is not None),
        *target.shared_params,
        *target.buffers,
    ]
    freed = inventory.alive(kept)
    # Other pageable buffers may never have been touched, and then freeing them gains nothing.
    state = [tensor for facts in target.engines for _, _, tensor in roles.optimizer_state(facts.engine)]
    pageable = total_bytes(tensor for tensor in state if tensor.device == HOST and not accelerator.is_pinned(tensor))
    pinned = 0 if caches.keeps_pinned_memory() else sum(entry.nbytes for entry in freed if entry.place == "pinned")
    return {
        "host": pageable + pinned,
        "device": sum(entry.nbytes for entry in freed if entry.place == "device"),
    }


def shortfall(demands: Iterable[Demand], pick: Callable[[Iterable[int]], int] = min) -> str | None:
    """What does not fit, or None. `pick` chooses among the ranks' readings of one limit."""
    sharing: dict[tuple[str, str], list[Demand]] = defaultdict(list)
    for each in demands:
        for side, needed in each["needed"].items():
            if needed > (left := each["room"][side] + each["freed"][side]):
                return _describe(needed, f"{'host' if side == 'host' else each['device']} memory", left)
        for name in each["limits"]:
            sharing[each["machine"], name].append(each)
    for (_, name), here in sharing.items():
        ranks = max(len(here), *(each["limits"][name][1] for each in here))
        needed, freed = sum(each["needed"]["host"] for each in here), sum(each["freed"]["host"] for each in here)
        # A rank outside the agreement is taken to need and free as much. What it frees helps only itself.
        needed += max(needed - freed, 0) * (ranks - len(here)) // len(here)
        if needed > (left := pick(each["limits"][name][0] for each in here) + freed):
            return _describe(needed, f"{name} for {ranks} rank(s) on {here[0]['hostname']}", left)
    return None


def _describe(needed: int, what: str, left: int) -> str:
    return f"the weights need {format_bytes(needed)} of {what}, and {format_bytes(left)} is available"
