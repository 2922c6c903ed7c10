"""The one copy loop between the host and the device, for teardown, streaming, sleep and snapshots.

The driver copies ordinary host memory on one thread. Here each of several threads takes a piece through a pinned
staging slot of its own, so that the link, the page faults and the copies within the host all work at once.
"""

import contextlib
import ctypes
import mmap
import queue
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future

import torch

from .._compat import pytorch
from ..errors import DoesNotFitError
from ..ranks import streams
from . import host_buffer, pages

Pair = tuple[torch.Tensor, torch.Tensor]  # A target and its source.

_SMALLEST = 2**18  # Less is not worth a thread.
_PIECE = 2 * pages.HUGE_PAGE
_AHEAD = 256 * 2**20
_WORTH_STAGING = 16 * 2**20


def copy(pairs: Iterable[Pair]) -> None:
    with Copier() as copier:
        deque(copier.copy(pairs), maxlen=0)


class Copier(contextlib.ExitStack):
    """It starts its threads and pins its staging slots when they are first needed, and keeps them until it closes."""

    def __init__(self) -> None:
        super().__init__()
        self._workers: pages.Workers | None = None
        self._slots: queue.SimpleQueue[torch.Tensor] | None = None
        self._unstaged = 0

    def copy(self, pairs: Iterable[Pair]) -> Generator[torch.Tensor, None, None]:
        """Yields each target when it has been filled, in order. It takes pairs a little ahead of that."""
        pending: deque[tuple[torch.Tensor, list[Future[None]]]] = deque()
        ahead = 0
        for target, source in pairs:
            pending.append((target, self._start(target, source.data)))
            ahead += target.nbytes
            del target, source
            while pending and (not pending[0][1] or (ahead > _AHEAD and len(pending) > 1)):
                ahead -= pending[0][0].nbytes
                yield _when_filled(*pending.popleft())
        while pending:
            yield _when_filled(*pending.popleft())

    def _start(self, target: torch.Tensor, source: torch.Tensor) -> list[Future[None]]:
        """No jobs if the copy is done, or if it is queued on the device's stream."""
        on_gpu = [each for each in (target, source) if not each.is_cpu]
        if len(on_gpu) == 2 or not all(each.is_cuda for each in on_gpu) or not _is_large_block(target, source):
            target.copy_(source)
            return []
        stream = torch.cuda.current_stream(on_gpu[0].device) if on_gpu else None
        into, out_of = _bytes_of(target), _bytes_of(source)
        if stream is not None and (target if target.is_cpu else source).is_pinned():
            return [self._threads().start(_copy_directly, into, out_of, stream)]
        if target.is_cpu:
            pages.advise(target.data_ptr(), target.nbytes, mmap.MADV_HUGEPAGE)
        if stream is not None and not self._can_stage(target.nbytes):
            _copy_directly(into, out_of, stream)
            return []
        # Cut at the borders of huge pages, so that no two threads fault in the same one.
        first = -into.data_ptr() % pages.HUGE_PAGE if target.is_cpu else 0
        cuts = [0, *range(first or _PIECE, len(into), _PIECE), len(into)]
        pieces = map(slice, cuts, cuts[1:])
        return [self._threads().start(_copy_piece, into, out_of, piece, stream, self._slots) for piece in pieces]

    def _threads(self) -> pages.Workers:
        if self._workers is None:
            self.callback(self._forget)
            self._workers = self.enter_context(pages.Workers())
        return self._workers

    def _forget(self) -> None:
        self._workers = self._slots = None

    def _can_stage(self, nbytes: int) -> bool:
        """It tries once to pin the slots. The driver may not get to that while a collective blocks the GPU."""
        is_first = self._unstaged < _WORTH_STAGING <= self._unstaged + nbytes
        self._unstaged += nbytes
        if is_first and self._threads().count > 1 and not streams.is_beside_stuck_work():
            with contextlib.suppress(DoesNotFitError):
                if host_buffer.is_pinned(buffer := host_buffer.allocate(self._threads().count * _PIECE)):
                    self._slots = queue.SimpleQueue()
                    for slot in buffer.split(_PIECE):
                        self._slots.put(slot)
        return self._slots is not None


def _is_large_block(target: torch.Tensor, source: torch.Tensor) -> bool:
    """Whether the copy is that of one long run of bytes."""
    return (target.dtype, target.shape) == (source.dtype, source.shape) and all(
        pytorch.is_ordinary(each)
        and each.nbytes >= _SMALLEST
        and each.is_contiguous()
        and not (each.is_conj() or each.is_neg() or each.is_quantized)
        and each.untyped_storage().nbytes() >= each.storage_offset() * each.element_size() + each.nbytes
        for each in (target, source)
    )


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.data.view(-1).view(torch.uint8)


def _when_filled(target: torch.Tensor, jobs: list[Future[None]]) -> torch.Tensor:
    for job in jobs:
        job.result()
    return target


def _copy_directly(target: torch.Tensor, source: torch.Tensor, stream: torch.cuda.Stream) -> None:
    """On the caller's stream, and so after whatever the caller had queued. Either may be an inference tensor."""
    with torch.cuda.stream(stream), torch.inference_mode():
        target.copy_(source)


def _copy_piece(
    target: torch.Tensor,
    source: torch.Tensor,
    piece: slice,
    stream: torch.cuda.Stream | None,
    slots: "queue.SimpleQueue[torch.Tensor] | None",
) -> None:
    size, into, out_of = piece.stop - piece.start, target.data_ptr() + piece.start, source.data_ptr() + piece.start
    if target.is_cpu:
        pages.populate(into, size)
    if stream is None or slots is None:
        ctypes.memmove(into, out_of, size)
        return
    slot = slots.get()
    try:
        if target.is_cpu:
            _copy_directly(slot[:size], source[piece], stream)
            ctypes.memmove(into, slot.data_ptr(), size)
        else:
            ctypes.memmove(slot.data_ptr(), out_of, size)
            _copy_directly(target[piece], slot[:size], stream)
    finally:
        slots.put(slot)
