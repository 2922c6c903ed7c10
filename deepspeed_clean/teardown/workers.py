"""The optimizer processes of ZenFlow and SuperOffload, and the CPU cores that they take from this one."""

import contextlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from multiprocessing.process import BaseProcess

import psutil

from .._compat import features
from ..engine.view import Engine

_SECONDS_TO_EXIT = 5
_THREADS = "OMP_NUM_THREADS"


@dataclass(frozen=True)
class CpuShare:
    cores: frozenset[int]
    threads: str | None


_before_workers: CpuShare | None = None


def remember_cpu_share(running: Iterable[Engine]) -> None:
    """Note this process's cores, unless one of the running engines has narrowed them already."""
    global _before_workers
    if hasattr(os, "sched_getaffinity") and not any(features.workers_of(engine.raw) for engine in running):
        _before_workers = CpuShare(frozenset(os.sched_getaffinity(os.getpid())), os.environ.get(_THREADS))


def stop(process: BaseProcess, *, last: bool) -> None:
    """End a worker. It holds no weights of its own, only optimizer state. The last one's cores are taken back."""
    if last and process.is_alive():
        _take_back_cores(process)
    process.terminate()
    process.join(_SECONDS_TO_EXIT)
    process.kill()
    process.join()


def _take_back_cores(process: BaseProcess) -> None:
    narrowed = os.sched_getaffinity(os.getpid())
    # Without a note from before, the best guess is the two shares together.
    before = _before_workers or CpuShare(
        frozenset(narrowed | os.sched_getaffinity(process.pid or 0)), os.environ.get(_THREADS)
    )
    for thread in psutil.Process().threads():  # Those started since have inherited the narrow set.
        with contextlib.suppress(ProcessLookupError):
            if os.sched_getaffinity(thread.id) == narrowed:
                os.sched_setaffinity(thread.id, before.cores)
    if before.threads is None:
        os.environ.pop(_THREADS, None)
    else:
        os.environ[_THREADS] = before.threads
