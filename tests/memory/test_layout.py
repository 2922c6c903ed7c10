"""A segment can be cut into extents, and each of those filled again with its blocks at their addresses."""

import random
from itertools import pairwise

import pytest

from deepspeed_clean.memory import layout
from deepspeed_clean.memory.layout import Span

from rig.measure import MIB

START = 2**40 + 6 * MIB


def blocks_in(draw, is_small):
    """A segment as PyTorch's allocator leaves it: large blocks, and the gaps between them, are over 1 MiB."""
    sizes = (lambda: draw.randint(1, MIB // 4)) if is_small else (lambda: MIB + 1 + int(2 ** draw.uniform(0, 29)))
    blocks, cursor = [], START
    for _ in range(draw.randint(1, 7)):
        blocks += [Span(cursor, nbytes := sizes())]
        cursor += nbytes + -nbytes % 512
    nbytes = 2 * MIB if is_small else max(cursor - START + -(cursor - START) % (2 * MIB), 20 * MIB)
    return Span(START, nbytes), sorted(draw.sample(blocks, draw.randint(1, len(blocks))))


def assert_fills(whole, parts):
    assert (parts[0].address, parts[-1].end) == (whole.address, whole.end)
    assert all(first.end == second.address for first, second in pairwise(parts))


@pytest.mark.parametrize("is_small", [False, True])
def test_random_segments(is_small):
    for seed in range(2000):
        segment, blocks = blocks_in(random.Random(seed), is_small)
        assert_fills(segment, parts := layout.cut(segment, blocks))
        extents = {part: [block for block in blocks if part.address <= block.address < part.end] for part in parts}
        for extent, inside in ((part, inside) for part, inside in extents.items() if inside):
            assert inside[-1].end <= extent.end and extent.nbytes % (2 * MIB) == extent.address % (2 * MIB) == 0
            assert extent.nbytes == 2 * MIB if is_small else extent.nbytes >= 10 * MIB
            assert extent.nbytes - sum(block.nbytes for block in inside) < 86 * MIB * len(inside)
            assert_fills(extent, tiles := list(layout.tiles(extent, inside, is_small=is_small)))
            assert all((tile.nbytes <= MIB) == is_small and tile.nbytes % 512 == 0 for tile in tiles)
            sizes = dict(tiles)
            assert all(0 <= sizes[block.address] - block.nbytes < MIB + 512 for block in inside)
            assert_fills(extent, layout.chunks(extent))
