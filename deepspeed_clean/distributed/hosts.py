"""Which ranks share this machine. Under srun, Ray, MPICH or `mp.spawn`, no launcher variable says so."""

import contextlib
import functools
import os
import socket
from pathlib import Path

import psutil
import torch.distributed as dist

_PROC = Path("/proc")
_BACKEND_THREADS = ("pt_gloo_", "gloo_tcp_", "pt_nccl_")


@functools.cache
def identity() -> str:
    """Return a name that is the same in all containers on one kernel, which share its memory."""
    boot = _PROC / "sys/kernel/random/boot_id"
    return boot.read_text().strip() if boot.exists() else socket.gethostname()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def all_ranks() -> range:
    return range(world_size())


def other_ranks() -> tuple[int, ...]:
    """Return the process ids of this machine's other ranks, whether or not they ever call this package.

    A rank is known by the threads of its process groups, which a forked data loader lacks. PyTorch 2.4 does not name
    those threads, so there a rank is a process that has this one's parent and has loaded PyTorch. Those of another job
    can be among them, so a count must be capped at the world's size.
    """
    return _find_ranks(os.getpid(), id(dist.group.WORLD)) if world_size() > 1 else ()


def ranks_here() -> int:
    return min(1 + len(other_ranks()), world_size())


@functools.lru_cache(maxsize=1)
def _find_ranks(own: int, world: int) -> tuple[int, ...]:
    others = (int(name) for name in os.listdir(_PROC) if name.isdigit() and int(name) != own)
    return tuple(filter(_has_backend_thread if _has_backend_thread(own) else _is_sibling_with_pytorch, others))


def _is_sibling_with_pytorch(process: int) -> bool:
    with contextlib.suppress(psutil.Error, OSError):  # It has ended, or is hidden.
        if psutil.Process(process).ppid() == os.getppid():
            return b"libtorch_cpu" in (_PROC / f"{process}/maps").read_bytes()
    return False


def _has_backend_thread(process: int) -> bool:
    with contextlib.suppress(OSError):  # It has ended, or is hidden.
        for thread in os.listdir(f"{_PROC}/{process}/task")[1:]:
            with contextlib.suppress(OSError), open(f"{_PROC}/{process}/task/{thread}/comm", errors="replace") as name:
                if name.read().startswith(_BACKEND_THREADS):
                    return True
    return False
