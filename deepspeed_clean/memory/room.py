"""How much more memory this process can take."""

import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

# Running out of host memory kills the process, and the weights with it, so the last part is never planned for.
_USABLE_SHARE = 0.95

# For each cgroup version: its folder, and the names of its limit, its usage and the page cache within that usage.
_CGROUP_V2 = ("", "memory.max", "memory.current", ("inactive_file", "active_file"))
_CGROUP_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file"))


def on_host() -> int:
    """Host bytes that all ranks on this machine can still take between them."""
    return int(_USABLE_SHARE * min([psutil.virtual_memory().available, *cgroup_rooms()]))


def cgroup_rooms(membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> Iterator[int]:
    """The room under each limit on this process's cgroup and its ancestors. Page cache counts as room."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        folder, limit_name, usage_name, cache_names = _CGROUP_V1 if controllers else _CGROUP_V2
        own = Path(path.lstrip("/"))
        for group in (mount / folder / level for level in (own, *own.parents)):
            try:
                limit, usage = (int((group / name).read_text()) for name in (limit_name, usage_name))
                stats = dict(entry.split() for entry in (group / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # This level is not visible from here, or its limit is "max".
                continue
            yield max(limit - usage + sum(int(stats.get(name, 0)) for name in cache_names), 0)


def in_address_space() -> int:
    """Bytes that this process can still map under `ulimit -v`."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return sys.maxsize if limit == resource.RLIM_INFINITY else max(limit - psutil.Process().memory_info().vms, 0)


def ranks_on_host() -> int:
    """How many ranks share this machine, as the launcher tells it; without one, as many as could."""
    for name in ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"):
        if os.environ.get(name, "").isdigit():
            return max(int(os.environ[name]), 1)
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    gpus = torch.cuda.device_count()
    return min(ranks, gpus) if gpus > 1 else ranks


def for_this_rank() -> int:
    """Host bytes that this rank can take if every rank on the machine takes as much."""
    return min(on_host() // ranks_on_host(), in_address_space())


def on_device(device: torch.device) -> int:
    """Device bytes that this process can still allocate. Only CUDA says; elsewhere the allocation itself decides."""
    if device.type != "cuda":
        return sys.maxsize
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return max(min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device), 0)
