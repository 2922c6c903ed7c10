"""A GPU on which a collective waits for another rank.

NCCL's kernel spins until its peers come. Until then a device-wide synchronize blocks, and so do freeing cached memory
and loading a new kernel. Aborting the collective is no way out: the work queued behind it would go on with garbage,
and may be an optimizer step.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import torch
import torch.distributed as dist

from .._compat import HOST, accelerator
from ..errors import RankError
from .deadlines import DEFAULT_TIMEOUT, GRACE, Task, log, poll

T = TypeVar("T")

_STREAMS_TO_TRY = 8

_is_beside = ContextVar("is_beside", default=False)
is_beside_stuck_work = _is_beside.get


def task(action: Callable[[], T], *, start: bool = True) -> Task[T]:
    """Start a task on this thread's device and stream. A new thread starts with neither."""
    if accelerator.device().type != "cuda":
        return Task(action, start=start)
    stream = torch.cuda.current_stream()

    def on_stream() -> T:
        torch.cuda.set_stream(stream)
        return action()

    return Task(on_stream, start=start)


def uninterrupted(action: Callable[[], object]) -> None:
    """Run an action that needs no other rank to its end. Ctrl-C reaches only the main thread, and is raised after."""
    running, interrupt, has_ended = task(action, start=False), None, False
    while not has_ended:
        try:
            running.start()
            while not running.wait(DEFAULT_TIMEOUT):
                log("still moving memory")
            has_ended = True
        except BaseException as error:  # noqa: BLE001 - it is raised below
            interrupt = error
    if interrupt is not None:
        raise interrupt
    running.result()


class Synchronization:
    """A device-wide synchronize that can be given up on."""

    def __init__(self) -> None:
        self._started, self._task = time.monotonic(), None
        log("waiting for the device")
        if accelerator.device() != HOST and dist.is_initialized() and dist.get_world_size() > 1:
            self._task = task(accelerator.synchronize)
        else:
            accelerator.synchronize()

    def ends_within(self, seconds: float) -> bool:
        """Return whether it ends within this many seconds of its start."""
        if self._task is None:
            return True
        if ended := self._task.wait(self._started + seconds - time.monotonic()):
            self._task.result()
        return ended


@contextmanager
def beside_stuck_work() -> Iterator[None]:
    """Keep this block's copies to the host from queueing behind a collective. Streams can share a hardware queue."""
    for _ in range(_STREAMS_TO_TRY):
        stream = torch.cuda.Stream()
        if poll(stream.record_event().query, GRACE / _STREAMS_TO_TRY):
            token = _is_beside.set(True)
            try:
                with torch.cuda.stream(stream):
                    yield
            finally:
                _is_beside.reset(token)
            return
    raise RankError("The GPU is blocked by a collective that another rank never joined.")
