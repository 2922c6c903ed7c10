"""The gather. Each rank's elements of all the tensors form one stream of bytes, sent in equal all-gathers."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from tqdm import tqdm

from ..distributed import GRACE, RankAgreement
from ..distributed.collectives import Series, StoppedError
from ..errors import DoesNotFitError
from ..memory import copying
from ..memory.copying import Copier
from .sharded import ShardedTensor

T = TypeVar("T")
Sources = Mapping[nn.Parameter, ShardedTensor]
Wholes = dict[nn.Parameter, torch.Tensor]

_SMALLEST_MESSAGE = 2**20
_LARGEST_MESSAGE = 64 * 2**20
_WITH_ROOM = 10  # Times as much, for two messages and a row.

SECONDS_BEFORE_SHOWING = 2.0


def by_group(sources: Sources) -> dict[dist.ProcessGroup, list[nn.Parameter]]:
    """Return the parameters of which other ranks have a part."""
    found: dict[dist.ProcessGroup, list[nn.Parameter]] = {}
    for param, source in sources.items():
        if source.group is not None and source.ranks > 1:
            found.setdefault(source.group, []).append(param)
    return found


def longest_part(sources: Sequence[ShardedTensor]) -> int:
    """Return the most bytes that any rank has of these tensors of one group."""
    return max(sum(len(s.span(rank)) * s.dtype.itemsize for s in sources) for rank in range(sources[0].ranks))


def in_runs(sized: Iterable[tuple[T, int]], limit: int) -> Iterator[list[T]]:
    """Yield the items in runs of up to `limit` bytes. One that is larger is alone."""
    run: list[T] = []
    used = 0
    for item, size in sized:
        if run and used + size > limit:
            yield run
            run, used = [], 0
        run.append(item)
        used += size
    if run:
        yield run


def gather(
    sources: Sources,
    wanted: Iterable[nn.Parameter],
    device: torch.device,
    agreement: RankAgreement,
    *,
    private: bool = False,
    agree: Callable[[], object] | None = None,
    room: int = 0,
) -> Wholes:
    """Needs the ranks of the agreement. The whole values of the parameters that this rank wants. It changes none.

    What is all on this rank is not copied: its result is a view of the source, wherever that is.
    With `private` the bytes go through a new gloo group. `agree` holds the round that precedes the collectives.
    `room`, the same on every rank, is device memory that may be spent on larger and therefore faster messages.
    """
    wholes, groups = _allocate({p: sources[p] for p in wanted if p in sources}, device), by_group(sources)
    parts = {group: [sources[param] for param in params] for group, params in groups.items()}
    gathers = [
        Gather(group, each, agreement.timeout, private, *_messages(each, room // len(parts)))
        for group, each in parts.items()
    ]
    with in_step(gathers, agreement):
        agree() if agree else agreement.agree("start the gather")
        total = sum(sources[param].nbytes for params in groups.values() for param in params)
        with progress_bar("Gathering weights", total, agreement.rank) as bar, Copier() as copier:
            for each, params in zip(gathers, groups.values(), strict=True):
                each.series.connect(agreement.call or "")
                each.run(map(wholes.get, params), bar.update, copier)
    return wholes


def _messages(sources: Sequence[ShardedTensor], room: int) -> tuple[int, bool]:
    """Return the most that a rank sends at once, and whether a second message fits.

    Without room, the buffer takes what the largest tensor does in 16 bits.
    """
    ranks, largest = sources[0].ranks, 2 * max(source.shape.numel() for source in sources)
    modest = max(min(max(largest, _SMALLEST_MESSAGE), _LARGEST_MESSAGE) // (ranks + 1), 1)
    generous = min(room, _WITH_ROOM * _LARGEST_MESSAGE) // (2 * ranks + 1)
    return max(modest, generous), generous >= modest


def _allocate(sources: Sources, device: torch.device) -> Wholes:
    copying.reserve((source.nbytes for source in sources.values() if source.ranks > 1), device)
    return {
        param: source.own_elements().view(source.shape)
        if source.ranks == 1
        else param.data.new_empty(source.shape, dtype=source.dtype, device=device)
        for param, source in sources.items()
    }


@contextlib.contextmanager
def in_step(gathers: list["Gather"], agreement: RankAgreement) -> Iterator[None]:
    """Stop the other ranks' gathers too, if this block raises once its first round has taken place."""
    earlier = agreement.latest
    try:
        yield
    except BaseException as error:
        has_met = (
            agreement.latest not in (None, earlier) and agreement.latest and agreement.latest.took_place(GRACE / 2)
        )
        for each in gathers if has_met and not isinstance(error, DoesNotFitError) else ():
            each.series.abandon()
        if isinstance(error, StoppedError):
            agreement.raise_failure(str(error))
        raise


class _Piece(NamedTuple):
    """Bytes of one tensor that one rank sends in one all-gather."""

    tensor: int
    in_part: slice
    in_whole: slice
    in_row: slice


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)


def _rows(sources: Sequence[ShardedTensor], rank: int, width: int) -> Iterator[list[_Piece]]:
    """Yield what a rank sends in each all-gather."""
    row: list[_Piece] = []
    used = 0
    for index, source in enumerate(sources):
        span = source.span(rank)
        first, stop = span.start * source.dtype.itemsize, span.stop * source.dtype.itemsize
        start = first
        while start < stop:
            end = min(stop, start + width - used)
            row.append(
                _Piece(index, slice(start - first, end - first), slice(start, end), slice(used, used + end - start))
            )
            start, used = end, used + end - start
            if used == width:
                yield row
                row, used = [], 0
    yield row
    yield from itertools.repeat([])


class Gather:
    """The gather of the tensors of one process group."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        sources: Sequence[ShardedTensor],
        timeout: float,
        private: bool,
        widest: int,
        can_put_aside: bool = False,
    ) -> None:
        """A rank sends up to `widest` bytes at once. With `can_put_aside` there is room for a second message."""
        self._can_put_aside = can_put_aside
        longest = longest_part(sources)
        count = -(-longest // widest)
        width = -(-longest // max(count, 1))
        self.series = Series(group, width, count, timeout, private)
        plans = [_rows(sources, rank, width) for rank in range(group.size())]
        self._messages = itertools.islice(zip(*plans, strict=False), count)
        self._own_part = functools.lru_cache(1)(lambda index: _bytes_of(sources[index].own_elements()))
        self._in_flight: Sequence[list[_Piece]] | None = None

    def start(self) -> None:
        """Needs every rank of the group. Starts the next all-gather, unless one is under way or none is left."""
        if self._in_flight is None and (pieces := next(self._messages, None)) is not None:
            rank = self.series.group.rank()
            for piece in pieces[rank]:
                self.series.rows[rank, piece.in_row] = self._own_part(piece.tensor)[piece.in_part]
            self.series.start()
            self._in_flight = pieces

    def run(self, wholes: Iterator[torch.Tensor | None], advance: Callable[[int], object], copier: Copier) -> None:
        """Needs every rank of the group. Takes one tensor to fill for each source, or None."""
        targets = [None if whole is None else _bytes_of(whole) for whole in wholes]
        # On its way to the host, a message is first put aside, so that the next can arrive meanwhile.
        is_download = not self.series.rows.is_cpu and any(each is not None and each.is_cpu for each in targets)
        self.start()
        while (pieces := self._in_flight) is not None:
            self.series.wait()
            rows, self._in_flight = self.series.rows, None
            if is_download and self._can_put_aside and self.series.has_more:
                rows = rows.clone()
                self.start()
            received = (
                (target[piece.in_whole], row[piece.in_row])
                for row, sent in zip(rows, pieces, strict=True)
                for piece in sent
                if (target := targets[piece.tensor]) is not None
            )
            advance(sum(target.nbytes for target in copier.copy(received)))
            self.start()


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # Otherwise tqdm starts a thread that never ends.


_Bar.set_lock(threading.RLock())  # The default lock is a semaphore, shared between processes.


def progress_bar(description: str, total_bytes: int, rank: int) -> Any:
    """Return a bar that shows on rank 0, and only if the work turns out to be slow."""
    return _Bar(
        desc=description,
        total=total_bytes,
        unit="B",
        unit_scale=True,
        unit_divisor=1024,
        delay=SECONDS_BEFORE_SHOWING,
        disable=rank != 0 or not total_bytes,
    )
