"""The report of `segments()`."""

import os
from typing import Any, Literal

from .base import Record, Role, format_bytes, format_table

_SEGMENTS_SHOWN = 5


class Owner(Record):
    """A storage, and the size of the block that it occupies."""

    role: Role
    name: str
    nbytes: int


class Segment(Record):
    """One piece of memory that the caching allocator has from the driver."""

    address: int
    size: int
    stream: int
    pool: Literal["small", "large"]
    private_pool: tuple[int, int] | None  # A CUDA graph's or a MemPool's.
    expandable: bool
    allocated: int
    active: int  # Allocated, or freed while another stream may still use it.
    free: int
    largest_free: int
    releasable: int
    owners: tuple[Owner, ...]  # Largest first. What they leave of `allocated` has no known owner.

    @property
    def stranded(self) -> int:
        return self.size - self.allocated - self.releasable

    def __str__(self) -> str:
        named = [f"{owner.name} ({owner.role}, {format_bytes(owner.nbytes)})" for owner in self.owners[:2]]
        if rest := self.allocated - sum(owner.nbytes for owner in self.owners[:2]):
            named.append(f"{format_bytes(rest)} in {'other' if named else 'unnamed'} blocks")
        cause = ", ".join(named) or ("its private pool" if self.private_pool else "nothing")
        return f"{format_bytes(self.stranded)} of a {format_bytes(self.size)} segment is stranded by {cause}"


class SegmentsReport(Record):
    """One GPU's caching allocator. Where it tells its segments, allocated + releasable + stranded = reserved."""

    format_version: Literal[1] = 1
    path: Literal["native", "python", "totals", "none"]
    reason: str | None  # Why the path is not "native".
    device: int | None = None
    reserved: int = 0
    allocated: int = 0
    releasable: int = 0  # What emptying the cache would return.
    stranded: int = 0  # Unused, in segments that cannot be returned.
    outside: int = 0  # In use on the GPU but not reserved by this allocator: contexts, libraries, other processes.
    segments: tuple[Segment, ...] = ()

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draw the segments, coloured by role, and return the figure. A path ending in .png or .svg saves it."""
        from .segment_map import draw

        return draw(self, path)

    def __str__(self) -> str:
        if self.path == "none":
            return f"No segments: {self.reason}."
        names = ["reserved", "allocated", *(["releasable", "stranded"] if self.path != "totals" else []), "outside"]
        worst = sorted((each for each in self.segments if each.stranded), key=lambda each: -each.stranded)
        how = f"{self.path}: {self.reason}" if self.reason else self.path
        lines = [
            f"{len(self.segments)} segments on GPU {self.device} ({how})",
            format_table([(name, format_bytes(getattr(self, name))) for name in names]),
            *map(str, worst[:_SEGMENTS_SHOWN]),
        ]
        if rest := worst[_SEGMENTS_SHOWN:]:
            lines.append(f"{format_bytes(sum(each.stranded for each in rest))} is stranded in {len(rest)} more")
        return "\n".join(lines)
