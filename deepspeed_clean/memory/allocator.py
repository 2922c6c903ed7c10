"""Reading the CUDA caching allocator's segments, natively or through PyTorch's snapshot."""

import bisect
import os
import re
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

from .._compat import cuda_allocator
from . import caches

_MIB = 2**20


class Summary(NamedTuple):
    address: int
    size: int
    stream: int
    private_pool: tuple[int, int]
    large: bool
    expandable: bool
    allocated: int
    active: int
    largest_free: int
    releasable: int


# An owner's index, its segment's index, and the size of the block in which its address lies.
BlockMatch = tuple[int, int, int]


def page_sizes() -> tuple[int, int]:
    """Return the units in which the small and the large pool's expandable segments map memory."""
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    large = re.search(r"large_segment_size_mb\s*:\s*(\d+)", settings)
    return 2 * _MIB, (int(large[1]) if large else 20) * _MIB


def read(
    helper: ModuleType | str | None, device: int, addresses: Sequence[int]
) -> tuple[list[Summary], list[BlockMatch]]:
    """Return one device's segments, and the allocated block that each of the addresses lies in."""
    if not isinstance(helper, ModuleType):
        summaries, matches = summarize(cuda_allocator.snapshot(), device, addresses, *page_sizes())
    else:
        rows, matches = helper.summarize(device, addresses, *page_sizes())
        summaries = list(map(Summary._make, rows))
    return [_as_ordinary(each) if each.private_pool in caches.own_pools else each for each in summaries], matches


def _as_ordinary(summary: Summary) -> Summary:
    """Describe a segment that came back from a sleep. Its pool has ended, so emptying the cache can return it."""
    return summary._replace(private_pool=(0, 0), releasable=0 if summary.allocated else summary.size)


def summarize(
    snapshot: Sequence[cuda_allocator.RawSegment],
    device: int,
    addresses: Sequence[int],
    small_page: int,
    large_page: int,
) -> tuple[list[Summary], list[BlockMatch]]:
    """Do in Python what csrc/segments.h does, on the output of `torch.cuda.memory_snapshot()`."""
    owners = sorted((address, index) for index, address in enumerate(addresses))
    summaries: list[Summary] = []
    matches: list[BlockMatch] = []
    for segment in snapshot:
        if segment["device"] == device:
            summary, owned = _summarize(segment, owners, large_page if _is_large(segment) else small_page)
            matches += [(owner, len(summaries), size) for owner, size in owned]
            summaries.append(summary)
    return summaries, matches


def _is_large(segment: cuda_allocator.RawSegment) -> bool:
    return bool(segment["segment_type"] == "large")


def _whole_pages(begin: int, end: int, page: int) -> int:
    return max(end // page - (begin + page - 1) // page, 0) * page


def _summarize(
    segment: cuda_allocator.RawSegment, owners: list[tuple[int, int]], page: int
) -> tuple[Summary, list[tuple[int, int]]]:
    address, pool = segment["address"], tuple(segment["segment_pool_id"])
    position, owned = bisect.bisect_left(owners, (address, 0)), []
    offset = unused_from = unused_pages = largest_free = 0
    for block in segment["blocks"]:
        end = offset + block["size"]
        if block["state"] == "active_allocated":
            if offset - unused_from >= page:
                unused_pages += _whole_pages(unused_from, offset, page)
            unused_from = end
            while position < len(owners) and owners[position][0] < address + offset:
                position += 1
            if position < len(owners) and owners[position][0] < address + end:
                owned.append((owners[position][1], block["size"]))
        elif block["state"] == "inactive":
            largest_free = max(largest_free, block["size"])
        offset = end

    releasable = 0
    if pool == (0, 0) and not segment["allocated_size"]:
        releasable = segment["total_size"]
    elif pool == (0, 0) and segment["is_expandable"]:
        releasable = unused_pages + _whole_pages(unused_from, offset, page)
    kind = segment["stream"], pool, _is_large(segment), segment["is_expandable"]
    use = segment["allocated_size"], segment["active_size"], largest_free, releasable
    return Summary(address, segment["total_size"], *kind, *use), owned
