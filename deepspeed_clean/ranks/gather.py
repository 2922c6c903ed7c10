"""Gathering spread tensors. Each rank's elements of all the tensors form one stream of bytes, sent in equal pieces."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from .._compat.spread import Spread
from .collectives import Series

_SMALLEST_MESSAGE = 2**20
_LARGEST_MESSAGE = 64 * 2**20


class _Piece(NamedTuple):
    """Bytes of one tensor that one rank sends in one all-gather."""

    tensor: int
    in_part: slice
    in_whole: slice
    in_row: slice


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)


def _rows(spreads: Sequence[Spread], rank: int, width: int) -> Iterator[list[_Piece]]:
    """What a rank sends in each all-gather."""
    row: list[_Piece] = []
    used = 0
    for index, spread in enumerate(spreads):
        span = spread.span(rank)
        first, stop = span.start * spread.dtype.itemsize, span.stop * spread.dtype.itemsize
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
    """The gather of the tensors of one process group. Its buffers take what the largest does in 16 bits."""

    def __init__(self, group: dist.ProcessGroup, spreads: Sequence[Spread], timeout: float, private: bool) -> None:
        largest = 2 * max(spread.shape.numel() for spread in spreads)
        widest = max(min(max(largest, _SMALLEST_MESSAGE), _LARGEST_MESSAGE) // (group.size() + 1), 1)
        longest = max(sum(len(s.span(rank)) * s.dtype.itemsize for s in spreads) for rank in range(group.size()))
        count = -(-longest // widest)
        self._spreads, self._width = spreads, -(-longest // max(count, 1))
        self.series = Series(group, self._width, count, timeout, private)

    def run(self, wholes: Iterator[torch.Tensor | None], advance: Callable[[int], object]) -> None:
        """Needs every rank of the group. Takes one tensor to fill for each spread, or None, as late as possible."""
        rows, group = self.series.rows, self.series.group
        plans = [_rows(self._spreads, rank, self._width) for rank in range(group.size())]
        own_part = functools.lru_cache(1)(lambda index: _bytes_of(self._spreads[index].own_elements()))
        taken: list[torch.Tensor | None] = []
        for pieces in itertools.islice(zip(*plans, strict=False), self.series.count):
            for piece in pieces[group.rank()]:
                rows[group.rank(), piece.in_row] = own_part(piece.tensor)[piece.in_part]
            self.series.all_gather()
            for row, sent in zip(rows, pieces, strict=True):
                for piece in sent:
                    while len(taken) <= piece.tensor:
                        taken.append(None if (whole := next(wholes)) is None else _bytes_of(whole))
                    if (target := taken[piece.tensor]) is not None:
                        target[piece.in_whole] = row[piece.in_row]
            advance(sum(sent[-1].in_row.stop for sent in pieces if sent))
