"""Pinned host memory of an exact size, which lives as long as any tensor views it.

PyTorch's pinned allocator rounds each block up to a power of two, and the driver pins and unpins its 4 KiB pages one
by one. A host buffer is an anonymous mapping on huge pages, registered with the driver after its pages exist.
"""

import contextlib
import ctypes
import itertools
import mmap
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial

import torch

from .._compat import HOST, accelerator
from ..distributed import DEFAULT_TIMEOUT, SHORT_WAIT, streams
from ..distributed.deadlines import Task
from ..errors import DoesNotFitError
from ..reports import format_bytes
from . import capacity, pages

_FEWEST_PAGES = 4  # For one thread.
_ALIGNMENT = 512  # As in PyTorch's CUDA allocator, on which kernels rely.
_BETWEEN_CHECKS = 2**30
_BLOCKED = "The driver did not get to pinning a host buffer. A collective may be waiting for another rank."
_PORTABLE_AND_MAPPED = 0x3  # Every GPU of the process may copy it, and kernels may read it.


class _Region:
    def __init__(self, nbytes: int) -> None:
        self.mapping = mmap.mmap(-1, nbytes + pages.HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self.mapping))
        self.offset = -start % pages.HUGE_PAGE
        self.address, self.nbytes = start + self.offset, nbytes
        self.process, self.device = os.getpid(), accelerator.device()
        self.is_registered = False


_regions: set[_Region] = set()
_unused: list[Callable[[], None]] = []  # Each frees what no tensor views any more, and has not been given a thread.
_freeing: set[Task[None]] = set()
_in_background = ContextVar("in_background", default=False)
_lock = threading.RLock()


def can_pin() -> bool:
    return accelerator.is_cuda()


def pinned_bytes() -> int:
    return sum(region.nbytes for region in list(_regions) if region.is_registered)


def owns(address: int) -> bool:
    """Return whether a buffer starts here."""
    return any(region.address == address for region in list(_regions))


def allocate(nbytes: int) -> torch.Tensor:
    """Return zeroed bytes. They are pinned unless there is no GPU or the driver refuses; `is_pinned` tells."""
    try:
        region = _Region(nbytes)
    except (OSError, OverflowError) as error:
        raise DoesNotFitError(f"A host buffer of {format_bytes(nbytes)} could not be mapped: {error}.") from None
    window = memoryview(region.mapping)[region.offset : region.offset + nbytes]
    weakref.finalize(window, _free, region).atexit = False
    _regions.add(region)
    buffer = torch.frombuffer(window, dtype=torch.uint8)
    try:
        _fault_in(region.address, nbytes)
        if can_pin():
            # A refusal stays as the calling thread's last CUDA error, which the next kernel launch there would raise.
            streams.task(lambda: _register(region, buffer)).result_within(DEFAULT_TIMEOUT, _BLOCKED)
    except BaseException:
        window, buffer = memoryview(b""), buffer.new_empty(0)  # Or the traceback would keep the memory.
        raise
    return buffer


def size_for(sizes: Iterable[int]) -> int:
    """Return the size of a buffer with a slot of each of these sizes."""
    return sum(size + -size % _ALIGNMENT for size in sizes)


def slots_in(buffer: torch.Tensor, sizes: Sequence[int]) -> list[torch.Tensor]:
    starts = itertools.accumulate((size_for([size]) for size in sizes), initial=0)
    return [buffer[start : start + size] for start, size in zip(starts, sizes, strict=False)]


def allocate_slots(sizes: Sequence[int]) -> list[torch.Tensor]:
    return slots_in(allocate(size_for(sizes)), sizes) if sizes else []


def is_pinned(buffer: torch.Tensor) -> bool:
    return any(region.is_registered and region.address == buffer.data_ptr() for region in list(_regions))


def unpin(address: int) -> None:
    """Let the kernel replace the pages of the buffer that starts here. The GPU must be idle."""
    for region in [each for each in list(_regions) if each.address == address and each.is_registered]:
        accelerator.unregister(address)
        region.is_registered = False


def pin_again(address: int) -> None:
    """Undo `unpin`. If the driver refuses, copies are slower and still right."""
    for region in [each for each in list(_regions) if each.address == address]:
        streams.task(partial(_register, region, None)).result_within(DEFAULT_TIMEOUT, _BLOCKED)


def _fault_in(address: int, nbytes: int) -> None:
    """Take the pages, and check the room again and again.

    Running out of memory would kill the process, and other ranks take theirs meanwhile.
    """
    pages.advise(address, nbytes, mmap.MADV_HUGEPAGE)
    with pages.Workers() as workers:
        for done in range(0, nbytes, _BETWEEN_CHECKS):
            rest = capacity.demand({HOST: nbytes - done}, others="nothing")
            capacity.require("The rest of a host buffer", {**rest, "room": {}})  # It has its addresses already.
            end = min(done + _BETWEEN_CHECKS, nbytes)
            size = pages.HUGE_PAGE * max(-(-(end - done) // (pages.HUGE_PAGE * workers.count)), _FEWEST_PAGES)
            for job in [workers.start(_touch, address + at, min(size, end - at)) for at in range(done, end, size)]:
                job.result()


def _touch(address: int, nbytes: int) -> None:
    if not pages.populate(address, nbytes):
        ctypes.memset(address, 0, nbytes)


def _register(region: _Region, owner: torch.Tensor | None) -> None:
    """Pin a region. `owner` keeps the memory mapped, should the caller be interrupted."""
    if accelerator.register(region.address, region.nbytes, _PORTABLE_AND_MAPPED):
        region.is_registered = True
        # Otherwise the kernel copies every pinned page at each fork.
        pages.advise(region.address, region.nbytes, mmap.MADV_DONTFORK)


def _free(region: _Region) -> None:
    """Free a region whose last view has gone."""

    def release() -> None:
        if region.is_registered:
            accelerator.unregister(region.address)
        region.mapping.close()
        _regions.discard(region)

    if region.is_registered:
        free_when_idle(release, region.device, region.process)
    elif region.process == os.getpid():
        release()


def free_when_idle(free: Callable[[], None], device: torch.device, process: int) -> None:
    """Free memory once the GPU has done all work that may use it, on any stream.

    A forked child keeps what its parent process made: it may have mapped something else there.
    """
    if process != os.getpid():
        return
    _unused.append(partial(accelerator.when_idle, device, free))
    is_blocked = any(not task.wait(0) for task in list(_freeing))
    finish_freeing(0 if is_blocked or _in_background.get() else SHORT_WAIT)


def finish_freeing(seconds: float) -> None:
    """Wait until unused buffers have been returned. A collective that blocks the GPU delays that until it ends."""
    if not (_unused or _freeing) or accelerator.is_capturing():  # A synchronize would ruin a CUDA graph's capture.
        return
    with _lock:
        while _unused:
            _freeing.add(Task(_unused.pop()))
    deadline = time.monotonic() + seconds
    _freeing.difference_update([task for task in list(_freeing) if task.wait(deadline - time.monotonic())])


@contextlib.contextmanager
def freed_in_background() -> Iterator[None]:
    """Keep dropped buffers from waiting for the driver in this block. Call `finish_freeing` later."""
    token = _in_background.set(True)
    try:
        yield
    finally:
        _in_background.reset(token)
