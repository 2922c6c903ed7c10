"""The arithmetic of taking a segment from PyTorch's CUDA allocator, and of giving it back with the same blocks."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from .copying import SMALL, block_size

PAGE = 2 * 2**20  # The driver maps multiples of this.
REGION = 32 * 2**20  # It asks the kernel for addresses in multiples of this.
_CHUNK = 256 * 2**20
_SMALLEST_EXACT = 10 * 2**20  # For a smaller request the allocator makes a segment of a standard size.


class Span(NamedTuple):
    address: int
    nbytes: int

    @property
    def end(self) -> int:
        return self.address + self.nbytes


def chunks(span: Span) -> list[Span]:
    """Cut a span into the parts whose memory is made, copied and mapped one after the other."""
    return [Span(at, min(_CHUNK, span.end - at)) for at in range(span.address, span.end, _CHUNK)]


def cut(segment: Span, blocks: Sequence[Span]) -> list[Span]:
    """Cut the large gaps between its blocks out of a segment. Returns all parts in order, those gaps too."""
    lows = [segment.address, *(-(-(block.end + _SMALLEST_EXACT) // REGION) * REGION for block in blocks)]
    highs = [*((block.address - _SMALLEST_EXACT) // REGION * REGION for block in blocks), segment.end]
    gaps = (edge for low, high in zip(lows, highs, strict=True) if low < high for edge in (low, high))
    edges = sorted({segment.address, segment.end, *gaps})
    return [Span(start, end - start) for start, end in pairwise(edges)]


def tiles(segment: Span, blocks: Sequence[Span], *, is_small: bool) -> Iterator[Span]:
    """Yield requests that fill an empty segment from its start, so that one begins where each of the blocks does.

    A request of up to `SMALL` bytes goes to a small segment, and a larger one to a large segment.
    """
    cursor, limits = segment.address, [*(block.address for block in blocks), segment.end]
    for index, limit in enumerate(limits):
        if index:
            end = cursor + block_size(blocks[index - 1].nbytes)
            end = limit if not is_small and limit - end <= SMALL else end
            yield Span(cursor, end - cursor)
            cursor = end
        while cursor < limit:
            yield (filler := Span(cursor, min(limit - cursor, SMALL) if is_small else limit - cursor))
            cursor = filler.end
