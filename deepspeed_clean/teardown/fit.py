"""Whether the weights will fit where they are going."""

import socket
from collections.abc import Iterable, Mapping
from typing import TypedDict

import torch
from torch import nn

from .._compat import accelerator, partitions, roles
from .._compat.accelerator import HOST
from .._compat.spread import Spread
from ..memory import room
from ..memory.inventory import Inventory, total_bytes
from ..reports import format_bytes
from .target import Target


class Demand(TypedDict):
    """One rank's needs, in bytes."""

    place: str
    needed: int
    freed: int  # What teardown frees in that place before it needs anything.
    room: int  # What this process alone may take.
    host: str | None  # The machine whose memory the ranks share; None for a device.
    host_room: int
    ranks_on_host: int


def is_16_bit(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16)


def needed_bytes(
    tensors: Iterable[torch.Tensor], sources: Mapping[nn.Parameter, Spread], destination: torch.device, master: bool
) -> int:
    """The size of the weights that are not yet whole, of the right dtype and at the destination."""
    total = 0
    for tensor in tensors:
        source = sources.get(tensor) if isinstance(tensor, nn.Parameter) else None
        now = source or tensor
        itemsize = 4 if master and is_16_bit(tensor) else now.dtype.itemsize
        if (source and source.ranks > 1) or now.device != destination or now.dtype.itemsize != itemsize:
            total += now.shape.numel() * itemsize
    return total


def demand(
    target: Target,
    sources: Mapping[nn.Parameter, Spread],
    destination: torch.device | None,
    master: bool,
    inventory: Inventory,
) -> Demand:
    on_host = destination in (None, HOST)
    tensors = [*target.params, *target.buffers]
    needed = 0 if destination is None else needed_bytes(tensors, sources, destination, master)
    return Demand(
        place="host" if on_host else str(destination),
        needed=needed,
        freed=_freed_bytes(target, sources, on_host, inventory) if needed else 0,
        room=room.in_address_space() if on_host else room.on_device(accelerator.device()),
        host=socket.gethostname() if on_host else None,
        host_room=room.on_host() if on_host and needed else 0,
        ranks_on_host=room.ranks_on_host(),
    )


def _freed_bytes(target: Target, sources: Mapping[nn.Parameter, Spread], on_host: bool, inventory: Inventory) -> int:
    kept = [
        *(partitions.shard(param) if partitions.is_partitioned(param) else param for param in target.params),
        *(source.read() for source in sources.values() if source.device is not None),
        *target.shared_params,
        *target.buffers,
    ]
    freed = inventory.alive(kept)
    if not on_host:
        return sum(entry.nbytes for entry in freed if entry.place == "device")
    # Other pageable buffers may never have been touched, and then freeing them gains nothing.
    state = [tensor for facts in target.engines for _, _, tensor in roles.optimizer_state(facts.engine)]
    pageable = total_bytes(tensor for tensor in state if tensor.device == HOST and not accelerator.is_pinned(tensor))
    return pageable + sum(entry.nbytes for entry in freed if entry.place == "pinned")


def shortage(demands: list[Demand], *, every_rank: bool) -> str | None:
    """What does not fit, or None. With `every_rank`, a host's ranks that sent no demand are taken to need as much."""
    for each in demands:
        if each["needed"] > each["room"] + each["freed"]:
            return _describe(each["needed"], f"{each['place']} memory", each["room"] + each["freed"])
    for host in sorted({each["host"] for each in demands if each["host"] and each["needed"]}):
        here = [each for each in demands if each["host"] == host and each["needed"]]
        ranks = here[0]["ranks_on_host"] if every_rank and len(demands) == 1 else len(here)
        needed = sum(each["needed"] for each in here) * ranks // len(here)
        available = min(each["host_room"] for each in here) + sum(each["freed"] for each in here) * ranks // len(here)
        if needed > available:
            return _describe(needed, f"host memory for {ranks} rank(s) on {host}", available)
    return None


def _describe(needed: int, what: str, available: int) -> str:
    return f"the weights need {format_bytes(needed)} of {what}, and {format_bytes(available)} is available"
