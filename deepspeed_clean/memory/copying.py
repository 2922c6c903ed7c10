"""The one copy loop between the host and the device, for teardown, streaming, sleep and snapshots.

The driver copies ordinary host memory on one thread. Here each of several threads takes a piece through a pinned
staging slot of its own, so that the link, the page faults and the copies within the host all work at once. The threads
take turns with the GIL, so each piece costs as few calls as possible.
"""

import contextlib
import ctypes
import mmap
import queue
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence

import torch

from .._compat import pytorch
from ..distributed import streams
from ..errors import DoesNotFitError
from . import host_buffer, pages

Pair = tuple[torch.Tensor, torch.Tensor]  # A target and its source.
_Slots = queue.SimpleQueue[torch.Tensor]
_Waits = list[Callable[[], object]]

_SMALLEST = 2**18  # Less is not worth a thread.
_PIECE = 4 * pages.HUGE_PAGE
_AHEAD = 256 * 2**20
_WORTH_STAGING = 16 * 2**20

# Sizes in PyTorch's CUDA allocator: blocks are multiples of the first, and those above the second share a pool.
_BLOCK = 512
SMALL = 2**20


def copy(pairs: Iterable[Pair]) -> None:
    with Copier() as copier:
        deque(copier.copy(pairs), maxlen=0)


@contextlib.contextmanager
def meanwhile(pairs: Iterable[Pair]) -> Iterator[None]:
    """Run the copies during this block, and wait for them at its end."""
    with Copier() as copier:
        started = [(target, copier.start(target, source.data), source) for target, source in pairs]
        yield
        for target, waits, _ in started:
            _when_filled(target, waits)


class Copier(contextlib.ExitStack):
    """A series of copies. It starts threads and pins slots when they are first needed, and keeps them to its end."""

    def __init__(self) -> None:
        super().__init__()
        self._workers: pages.Workers | None = None
        self._slots: _Slots | None = None
        self._unstaged = 0

    def copy(self, pairs: Iterable[Pair]) -> Generator[torch.Tensor, None, None]:
        """Yield each target when it has been filled, in order. Pairs are taken a little ahead of that."""
        pending: deque[tuple[torch.Tensor, _Waits]] = deque()
        ahead = 0
        for target, source in pairs:
            pending.append((target, self.start(target, source.data)))
            ahead += target.nbytes
            del target, source
            while pending and (not pending[0][1] or (ahead > _AHEAD and len(pending) > 1)):
                ahead -= pending[0][0].nbytes
                yield _when_filled(*pending.popleft())
        while pending:
            yield _when_filled(*pending.popleft())

    def start(self, target: torch.Tensor, source: torch.Tensor) -> _Waits:
        """Start a copy, and return what to wait for: nothing if the copy is done, or stays on the device."""
        on_host, other = (target, source) if target.is_cpu else (source, target)
        if not (on_host.is_cpu and (other.is_cpu or other.is_cuda) and _is_one_run_of_bytes(target, source)):
            target.copy_(source)
            return []
        stream = torch.cuda.current_stream(other.get_device()) if other.is_cuda else None
        if stream is not None and on_host.is_pinned():
            target.copy_(source, non_blocking=True)
            return [stream.record_event().synchronize]
        if (nbytes := target.nbytes) >= pages.HUGE_PAGE and target.is_cpu:
            pages.advise(target.data_ptr(), nbytes, mmap.MADV_HUGEPAGE)
        if nbytes < _SMALLEST or self._threads().count == 1 or (stream is not None and not self._can_stage(nbytes)):
            if nbytes >= _SMALLEST and target.is_cpu:
                pages.populate(target.data_ptr(), nbytes)
            target.copy_(source)
            return []
        size = -(-nbytes // -(-nbytes // _PIECE))
        starts, start = range(0, nbytes, size), self._threads().start
        if stream is None:
            return [start(_copy_in_host, target, source, at, min(size, nbytes - at)).result for at in starts]
        pieces = zip(starts, other.data.view(-1).view(torch.uint8).split(size), strict=True)
        job = _download if target.is_cpu else _upload
        return [start(job, on_host, at, piece, stream, self._slots).result for at, piece in pieces]

    def _threads(self) -> pages.Workers:
        if self._workers is None:
            self.callback(self._forget)
            self._workers = self.enter_context(pages.Workers())
        return self._workers

    def _forget(self) -> None:
        self._workers = self._slots = None

    def _can_stage(self, nbytes: int) -> bool:
        """Return whether there are pinned slots.

        It tries once to pin the slots. The driver may not get to that while a collective blocks the GPU.
        """
        is_first = self._unstaged < _WORTH_STAGING <= self._unstaged + nbytes
        self._unstaged += nbytes
        if is_first and not streams.is_beside_stuck_work():
            with contextlib.suppress(DoesNotFitError), torch.inference_mode(False):
                if host_buffer.is_pinned(buffer := host_buffer.allocate(self._threads().count * _PIECE)):
                    self._slots = queue.SimpleQueue()
                    for slot in buffer.split(_PIECE):
                        self._slots.put(slot)
        return self._slots is not None


def _is_one_run_of_bytes(target: torch.Tensor, source: torch.Tensor) -> bool:
    """Return whether the copy is one of raw bytes. A storage may have been resized to less than its tensor."""
    return (target.dtype, target.shape) == (source.dtype, source.shape) and all(
        pytorch.is_ordinary(each)
        and each.is_contiguous()
        and not (each.is_conj() or each.is_neg() or each.is_quantized)
        and each.untyped_storage().nbytes() >= each.storage_offset() * each.element_size() + each.nbytes
        for each in (target, source)
    )


def _when_filled(target: torch.Tensor, waits: _Waits) -> torch.Tensor:
    for wait in waits:
        wait()
    return target


def _copy_in_host(target: torch.Tensor, source: torch.Tensor, start: int, size: int) -> None:
    ctypes.memmove(target.data_ptr() + start, source.data_ptr() + start, size)


def _download(target: torch.Tensor, start: int, piece: torch.Tensor, stream: torch.cuda.Stream, slots: _Slots) -> None:
    """Copy a piece to the host on the caller's stream, and so after whatever the caller had queued."""
    slot, size = slots.get(), piece.nbytes
    try:
        torch.cuda.set_stream(stream)
        slot[:size].copy_(piece)
        ctypes.memmove(target.data_ptr() + start, slot.data_ptr(), size)
    finally:
        slots.put(slot)


def _upload(source: torch.Tensor, start: int, piece: torch.Tensor, stream: torch.cuda.Stream, slots: _Slots) -> None:
    slot, size = slots.get(), piece.nbytes
    try:
        torch.cuda.set_stream(stream)
        ctypes.memmove(slot.data_ptr(), source.data_ptr() + start, size)
        with torch.inference_mode() if piece.is_inference() else contextlib.nullcontext():
            piece.copy_(slot[:size])
    finally:
        slots.put(slot)


def move(
    tensors: Sequence[torch.Tensor],
    device: torch.device,
    advance: Callable[[int], object] = int,
    copier: Copier | None = None,
) -> None:
    """Give each tensor a new, unpinned storage on the device. `advance` is told the bytes of each."""
    reserve((tensor.nbytes for tensor in tensors), device)
    slots = (torch.empty_like(tensor.data, device=device, pin_memory=False) for tensor in tensors)
    move_into(tensors, slots, advance, copier)


def move_into(
    tensors: Sequence[torch.Tensor],
    slots: Iterable[torch.Tensor],
    advance: Callable[[int], object] = int,
    copier: Copier | None = None,
) -> None:
    """Move each tensor by assignment to its `data`, so that it keeps its identity and is valid at every moment."""
    with Copier() as own:
        for filled, tensor in zip((copier or own).copy(zip(slots, tensors, strict=True)), tensors, strict=True):
            tensor.data = filled
            advance(tensor.nbytes)


def block_size(nbytes: int) -> int:
    return -(-nbytes // _BLOCK) * _BLOCK


def reserve(sizes: Iterable[int], device: torch.device) -> None:
    """Leave one free segment in the cache, from which allocations of these sizes are then cut back to back.

    Left to itself the allocator puts tensors of 1 to 10 MiB in segments of 20 MiB, and can waste a third of each.
    """
    total = sum(block_size(size) for size in sizes if size > SMALL)
    if device.type == "cuda" and total:
        # The allocator splits a block only if over 1 MiB remains. Without the segment the tensors may still fit.
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            torch.empty(total + SMALL + _BLOCK, dtype=torch.uint8, device=device)
