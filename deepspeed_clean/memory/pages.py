"""Faulting in host memory quickly: on huge pages, on several threads, and on the GPU's NUMA node.

A copy into new memory spends nine tenths of its time on page faults, unless they are taken like this.
"""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from ..distributed import hosts
from . import available

HUGE_PAGE = 2 * 2**20
_MOST_THREADS = 8
_MADV_POPULATE_WRITE = 23  # Since Linux 5.14.
_PCI_DEVICES = Path("/sys/bus/pci/devices")

_madvise = ctypes.CDLL(None).madvise  # Unlike `mmap.madvise`, it releases the GIL.
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def advise(address: int, nbytes: int, advice: int) -> bool:
    """Advise the kernel on every page that these bytes touch, and return whether it took the advice."""
    return not _madvise(address - address % mmap.PAGESIZE, nbytes + address % mmap.PAGESIZE, advice)


def populate(address: int, nbytes: int) -> bool:
    """Take the page faults of a write, and change no contents. False if the kernel cannot."""
    return advise(address, nbytes, _MADV_POPULATE_WRITE)


def cores_near_gpu() -> set[int]:
    """Return this thread's cores that are on the GPU's NUMA node, or all of them if none is or nothing says."""
    allowed = os.sched_getaffinity(0)
    gpu: Any = torch.cuda.get_device_properties(torch.cuda.current_device()) if torch.cuda.is_initialized() else None
    with contextlib.suppress(AttributeError, OSError):  # Older releases of PyTorch do not give the PCI address.
        folder = _PCI_DEVICES / f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
        return allowed & available.numbers_in((folder / "local_cpulist").read_text()) or allowed
    return allowed


class Workers(ThreadPoolExecutor):
    """Threads on this rank's share of the cores. Linux puts a page on the node of the first thread to touch it."""

    def __init__(self) -> None:
        cores = cores_near_gpu()
        self.count = max(min(len(os.sched_getaffinity(0)) // hosts.ranks_here(), len(cores), _MOST_THREADS), 1)
        super().__init__(self.count, "deepspeed_clean", _run_on, (cores,))

    def start(self, job: Callable[..., None], *args: object) -> Future[None]:
        try:
            return self.submit(job, *args)
        except RuntimeError:  # In an `atexit` handler no pool takes work.
            job(*args)
            done: Future[None] = Future()
            done.set_result(None)
            return done

    def __exit__(self, *error: object) -> None:
        self.shutdown(cancel_futures=True)


def _run_on(cores: set[int]) -> None:
    with contextlib.suppress(OSError):  # A sandbox may forbid it.
        os.sched_setaffinity(0, cores)


def is_read_only(storage: torch.UntypedStorage) -> bool:
    """Return whether a write would end the process, as in a table from `np.load(mmap_mode="r")`."""
    if storage.device.type != "cpu" or storage.resizable() or not storage.nbytes():
        return False
    if torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).is_pinned():
        return False
    with open("/proc/self/maps") as mappings:
        for line in mappings:
            span, permissions, _ = line.split(maxsplit=2)
            if storage.data_ptr() < int(span.partition("-")[2], 16):
                return "w" not in permissions
    return False
