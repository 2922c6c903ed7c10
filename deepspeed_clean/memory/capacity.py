"""The one check of whether something fits. It sums what the ranks of a host need."""

import re
import shutil
import socket
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Literal, TypedDict

import torch

from .._compat import HOST
from ..distributed import hosts
from ..errors import DoesNotFitError
from ..reports import format_bytes
from . import available

Sizes = Mapping[torch.device, int] | Mapping[Path, int]

# What the host's ranks that send no demand are taken to need: nothing, as much as this one, or what they have asleep.
Others = Literal["nothing", "alike", "waking"]

_HOST = "host memory"

# The CPU's allocator, NCCL, cuBLAS and cuDNN raise a plain RuntimeError.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|not enough memory|_ALLOC_FAILED|std::bad_alloc", re.I
)


class Demand(TypedDict):
    """One rank's needs, in bytes, by the name of the place. It can be sent to other ranks."""

    needed: dict[str, int]
    freed: dict[str, int]  # What the call frees before it needs anything.
    room: dict[str, int]  # What this process alone may take.
    limits: dict[str, tuple[int, int]]  # For each limit on host memory, the room, and the ranks that share it.
    machine: str
    hostname: str


def demand(needed: Sizes, freed: Sizes | None = None, others: Others = "alike") -> Demand:
    """Measure the room for these needs. The other ranks are counted only where that could matter."""
    sizes = _by_name(needed)
    on_host = sizes.get(_HOST, 0)
    rooms = {} if not on_host else available.for_waking(on_host) if others == "waking" else available.host_limits()
    most = on_host * hosts.world_size() if others == "alike" else 0
    return Demand(
        needed=sizes,
        freed=_by_name(freed or {}),
        room={_name_of(place): _room_in(place) for place, nbytes in needed.items() if nbytes},
        limits={name: (left, available.ranks_under(name) if most > left else 1) for name, left in rooms.items()},
        machine=hosts.identity(),
        hostname=socket.gethostname(),
    )


def _name_of(place: torch.device | Path) -> str:
    return f"disk in {place}" if isinstance(place, Path) else _HOST if place == HOST else f"{place} memory"


def _by_name(sizes: Sizes) -> dict[str, int]:
    return {_name_of(place): nbytes for place, nbytes in sizes.items()}


def _room_in(place: torch.device | Path) -> int:
    if isinstance(place, Path):
        return shutil.disk_usage(place).free
    return available.in_address_space() if place == HOST else available.on_device(place)


def shortfall(demands: Iterable[Demand], pick: Callable[[Iterable[int]], int] = min) -> str | None:
    """Describe what does not fit, in words that follow "needs". `pick` chooses among the readings of one limit."""
    sharing: dict[tuple[str, str], list[Demand]] = defaultdict(list)
    for each in demands:
        for place, room in each["room"].items():
            if each["needed"][place] > (left := room + each["freed"].get(place, 0)):
                return _describe(each["needed"][place], place, left)
        for name in each["limits"]:
            sharing[each["machine"], name].append(each)
    for (_, name), here in sharing.items():
        ranks = max(len(here), *(each["limits"][name][1] for each in here))
        needed, freed = sum(each["needed"][_HOST] for each in here), sum(each["freed"].get(_HOST, 0) for each in here)
        # A rank that sent no demand is taken to need and free as much. What it frees helps only itself.
        needed += max(needed - freed, 0) * (ranks - len(here)) // len(here)
        if needed > (left := pick(each["limits"][name][0] for each in here) + freed):
            return _describe(needed, f"{name} for {ranks} rank(s) on {here[0]['hostname']}", left)
    return None


def _describe(needed: int, place: str, left: int) -> str:
    return f"{format_bytes(needed)} of {place}, and {format_bytes(left)} is available"


def fits_on_host(nbytes: int) -> bool:
    return shortfall([demand({HOST: nbytes})]) is None


def require(what: str, wanted: Demand) -> None:
    if lacking := shortfall([wanted]):
        raise DoesNotFitError(f"{what} needs {lacking}.")


def with_host_need(wanted: Demand, nbytes: int) -> Demand:
    """Return the demand for another amount of host memory, against the room that was measured for this one."""
    return {**wanted, "needed": {_HOST: nbytes}}


def is_out_of_memory(error: BaseException) -> bool:
    is_typed = isinstance(error, torch.cuda.OutOfMemoryError | MemoryError)
    return is_typed or (isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error))))
