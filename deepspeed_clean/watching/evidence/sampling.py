"""The counters that are read at every step. Together they take well under a millisecond."""

import os
import sys
import time
from typing import NamedTuple

import torch

from ..._compat import accelerator, cuda_allocator
from ...memory import host_buffer, readings
from ...reports import Point

_PAGE = os.sysconf("SC_PAGE_SIZE")
# Counting malloc's bytes walks its free lists, which costs more than all else. So it is done only as often as this
# share of the time allows; but at least once in the shortest window, or if that is very slow, as on a fragmented heap,
# once in this share of the steps so far. That is often enough for the longest windows, and seldom in a long run.
_AFFORDABLE_SHARE = 0.001
_VERY_SLOW = 0.001
_MOST_SKIPPED = 3
_SHARE_OF_STEPS = 0.2

_MOST_POINTS = 512

Row = tuple[int, ...]  # The fields of a `Point`.


class Device(NamedTuple):
    allocated: int = 0
    peak_allocated: int = 0
    reserved: int = 0
    pinned: int = 0


class Sample(NamedTuple):
    """The counters whose trend is followed. All but the last two are in bytes."""

    allocated: int
    pinned: int
    heap: int  # Handed out by malloc, which includes the tensors of a CPU.
    anonymous: int  # Resident and in no file. It also has malloc's free pages, and Python's small objects.
    files: int  # What this process has put into the page cache: mapped, read from disk, or written.
    tensors: int  # How many Python has, plus a constant: each refers to its class.
    graphs: int  # How many steps' autograd graphs are alive.


class Sampler:
    def __init__(self) -> None:
        device = accelerator.device()
        self.gpu = device if device.type == "cuda" and torch.cuda.is_initialized() else None
        self.rss = self.mapped = self._transferred = 0
        self._heap: int | None = None
        self._heap_due, self._is_slow = 0.0, False
        self._steps = self._counted_at = self._last_gap = 0

    @property
    def heap_gap(self) -> int:
        """Return how many steps have lately had the same reading of the heap."""
        return max(self._last_gap, self._steps - self._counted_at)

    def device(self) -> Device:
        if self.gpu is None:
            return Device()
        return Device(*cuda_allocator.device_bytes(self.gpu.index), cuda_allocator.pinned_bytes())

    def sample(self, device: Device, graphs: int) -> Sample:
        """Read the counters, once in each step."""
        self._steps += 1
        most_skipped = max(_MOST_SKIPPED, _SHARE_OF_STEPS * self._steps if self._is_slow else 0)
        is_due = time.perf_counter() >= self._heap_due or self._steps - self._counted_at > most_skipped
        return self._sample(device, graphs, is_due)

    def exact_sample(self, graphs: int = 0) -> Sample:
        """Read every counter afresh, whatever it costs."""
        return self._sample(self.device(), graphs, True)

    def _sample(self, device: Device, graphs: int, with_heap: bool) -> Sample:
        self.rss, self.mapped = (
            int(pages) * _PAGE for pages in readings.read_counters("/proc/self/statm").split()[1:3]
        )
        if with_heap:
            self._count_heap()
            self._transferred = readings.disk_bytes()
        in_buffers = host_buffer.pinned_bytes()
        anonymous = self.rss - self.mapped - in_buffers
        self.mapped -= device.pinned  # The driver maps it as shared memory.
        files = self.mapped + self._transferred
        heap = anonymous if self._heap is None else self._heap
        return Sample(
            device.allocated, device.pinned + in_buffers, heap, anonymous, files, sys.getrefcount(torch.Tensor), graphs
        )

    def _count_heap(self) -> None:
        started = time.thread_time()
        self._heap = readings.malloc_bytes()
        cost = time.thread_time() - started
        self._heap_due = time.perf_counter() + cost / _AFFORDABLE_SHARE
        self._last_gap, self._counted_at = self._steps - self._counted_at or self._last_gap, self._steps
        self._is_slow = cost > _VERY_SLOW


class Timeline:
    def __init__(self) -> None:
        self._rows: list[Row] = []
        self._stride = 1
        self._count = 0

    def add(self, row: Row) -> None:
        if self._count % self._stride:
            self._rows[-1] = _highest(self._rows[-1], row)
        else:
            if len(self._rows) == _MOST_POINTS:
                self._rows = list(map(_highest, self._rows[::2], self._rows[1::2]))
                self._stride *= 2
            self._rows.append(row)
        self._count += 1

    def points(self) -> tuple[Point, ...]:
        return tuple(Point(**dict(zip(Point.model_fields, row, strict=True))) for row in self._rows)


def _highest(first: Row, second: Row) -> Row:
    return tuple(map(max, first, second))
