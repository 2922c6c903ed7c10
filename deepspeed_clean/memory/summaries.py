"""The twin of csrc/segments.h, which works on the output of `torch.cuda.memory_snapshot()`."""

import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple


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
Match = tuple[int, int, int]


def summarize(
    snapshot: Sequence[dict[str, Any]], device: int, addresses: Sequence[int], small_page: int, large_page: int
) -> tuple[list[Summary], list[Match]]:
    owners = sorted((address, index) for index, address in enumerate(addresses))
    summaries: list[Summary] = []
    matches: list[Match] = []
    for segment in snapshot:
        if segment["device"] == device:
            summary, owned = _summarize(segment, owners, large_page if _is_large(segment) else small_page)
            matches += [(owner, len(summaries), size) for owner, size in owned]
            summaries.append(summary)
    return summaries, matches


def _is_large(segment: dict[str, Any]) -> bool:
    return bool(segment["segment_type"] == "large")


def _whole_pages(begin: int, end: int, page: int) -> int:
    return max(end // page - (begin + page - 1) // page, 0) * page


def _summarize(
    segment: dict[str, Any], owners: list[tuple[int, int]], page: int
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
