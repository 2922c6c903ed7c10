"""How much more memory this process can take."""

import contextlib
import ctypes
import os
import re
import resource
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from .._compat import cuda_allocator
from ..distributed import hosts

# Running out of host memory kills the process, and the weights with it, so the last part is never planned for.
_USABLE_SHARE = 0.95

# For each cgroup version: its folder, and the names of its limits, its usage and the page cache within that usage.
# Above `memory.high` the kernel all but stops a process that has no swap.
_CGROUP_V2 = ("", ("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file"))
_CGROUP_V1 = (
    "memory",
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
)
_NODE_ROOM = re.compile(r"(?:MemFree|Active\(file\)|Inactive\(file\)|SReclaimable): +(\d+) kB")

_PROC, _SYS = Path("/proc"), Path("/sys")
_CLOSE_ON_EXEC = 1


def host_limits(process: int | str = "self") -> dict[str, int]:
    """Return the bytes left under each limit on a process's host memory.

    Processes that share a limit get the same name.
    """
    found = {"host memory": psutil.virtual_memory().available}
    found.update(cgroup_rooms(_PROC / str(process), _SYS))
    found.update(numa_rooms(_PROC / str(process), _SYS))
    return {name: int(_USABLE_SHARE * room) for name, room in found.items()}


def ranks_under(limit: str) -> int:
    """Return how many ranks on this machine, with this one, share one of its limits."""
    return min(1 + sum(limit in host_limits(process) for process in hosts.other_ranks()), hosts.world_size())


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):  # The kernel lacks it, it is hidden from here, or the process has ended.
        return path.read_text()
    return ""


def cgroup_rooms(process: Path, system: Path) -> Iterator[tuple[str, int]]:
    """Yield the room under the limit of a process's cgroup, and of each ancestor. Page cache counts as room."""
    for line in _read(process / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        folder, limit_names, usage_name, cache_names = _CGROUP_V1 if controllers else _CGROUP_V2
        own = Path(path.lstrip("/"))
        for group in (system / "fs/cgroup" / folder / level for level in (own, *own.parents)):
            limits = [int(text) for name in limit_names if (text := _read(group / name).strip()).isdigit()]
            if limits and (usage := _read(group / usage_name)):
                stats = dict(entry.split() for entry in _read(group / "memory.stat").splitlines())
                # In version 1 a container does not see the ancestor that sets its limit.
                limits.append(int(stats.get("hierarchical_memory_limit", sys.maxsize)))
                cache = sum(int(stats.get(name, 0)) for name in cache_names)
                # Each container sees its own cgroup as the root, so the path would not tell two apart.
                yield f"host memory in cgroup {group.stat().st_ino}", max(min(limits) - int(usage) + cache, 0)


def numa_rooms(process: Path, system: Path) -> Iterator[tuple[str, int]]:
    """Yield the room on the NUMA nodes to which a cpuset or `numactl --membind` confines a process, if either does."""
    folder = system / "devices/system/node"
    if len(every := numbers_in(_read(folder / "has_memory"))) < 2:
        return
    allowed = re.search(r"Mems_allowed_list:\s*(\S+)", _read(process / "status"))
    nodes = every & numbers_in(allowed[1]) if allowed else every
    # The first mapping is the program's own, and shows the process's policy. Reading all would walk every page.
    with contextlib.suppress(OSError), open(process / "numa_maps") as mappings:
        if bound := re.match(r"\S+ bind\S*:(\S+)", mappings.readline()):
            nodes = nodes & numbers_in(bound[1]) or nodes
    if nodes != every:
        kib = (int(size) for node in nodes for size in _NODE_ROOM.findall(_read(folder / f"node{node}/meminfo")))
        yield f"host memory on NUMA node(s) {sorted(nodes)}", 1024 * sum(kib)


def numbers_in(ranges: str) -> set[int]:
    """Return the numbers in the kernel's notation, such as `0-1,4`."""
    found = re.findall(r"(\d+)(?:-(\d+))?", ranges)
    return {number for first, last in found for number in range(int(first), int(last or first) + 1)}


def in_address_space() -> int:
    """Return the bytes that this process can still map under `ulimit -v`."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return sys.maxsize if limit == resource.RLIM_INFINITY else max(limit - psutil.Process().memory_info().vms, 0)


def for_this_rank() -> int:
    """Return the host bytes that this rank can take if every rank on the machine takes as much."""
    return min(min(host_limits().values()) // hosts.ranks_here(), in_address_space())


class Need:
    """Host memory that this rank will take when it wakes, which the machine's other ranks can see.

    It is an empty file with the number in its name, so it ends with this object, or with the process.
    """

    def __init__(self, nbytes: int) -> None:
        # conda's builds of Python have no `os.memfd_create`.
        descriptor = ctypes.CDLL(None).memfd_create(f"deepspeed_clean-needs-{nbytes}".encode(), _CLOSE_ON_EXEC)
        self.withdraw = weakref.finalize(self, os.close, descriptor)


def _needs_of(process: int) -> int:
    total = 0
    with contextlib.suppress(OSError):  # It has ended, or is hidden.
        for descriptor in (_PROC / f"{process}/fd").iterdir():
            with contextlib.suppress(OSError):
                total += sum(map(int, re.findall(r"deepspeed_clean-needs-(\d+)", os.readlink(descriptor))))
    return total


def for_waking(nbytes: int) -> dict[str, int]:
    """Return the room under each limit if every rank that still sleeps on this machine wakes as much as this one."""
    rooms = host_limits()
    for process in hosts.other_ranks():
        if needed := min(_needs_of(process), nbytes):
            for limit in rooms.keys() & host_limits(process).keys():
                rooms[limit] = max(rooms[limit] - needed, 0)
    return rooms


def on_device(device: torch.device) -> int:
    """Return the bytes that this process can still allocate.

    Only CUDA says; elsewhere the allocation itself decides.
    """
    if device.type != "cuda":
        return sys.maxsize
    free, total = torch.cuda.mem_get_info(device)
    allocated = torch.cuda.memory_allocated(device)
    room = free + torch.cuda.memory_reserved(device) - allocated
    # Only then is `allocated` a limit. It can exceed the device: PyTorch counts a pool that vLLM has unmapped.
    if (fraction := cuda_allocator.memory_fraction(device)) < 1:
        room = min(room, int(total * fraction) - allocated)
    return max(room, 0)
