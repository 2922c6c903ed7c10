"""The report of `segments()`."""

import os
from collections import Counter
from typing import TYPE_CHECKING, Literal

from ..errors import DeepSpeedCleanError
from . import plots
from .base import Record, Role, format_bytes, format_table, printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SEGMENTS_SHOWN = 5
_BARS = 24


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
        cause = printable(", ".join(named)) or ("its private pool" if self.private_pool else "nothing")
        return f"{format_bytes(self.stranded)} of a {format_bytes(self.size)} segment is stranded by {cause}"


class SegmentsReport(Record):
    """One GPU's caching allocator. Where it tells its segments, allocated + releasable + stranded = reserved."""

    kind: Literal["segments"] = "segments"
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

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw the segments, coloured by role, and return the figure. A path ending in .png or .svg saves it."""
        plots.check_path(path)
        if not self.segments:
            raise DeepSpeedCleanError(f"There are no segments to draw: {self.reason or 'the allocator holds none'}.")
        # After a backward pass most segments are empty, and would crowd out those that tell something.
        shown = [each for each in self.segments if each.releasable < each.size] or list(self.segments)
        totals = (f"{format_bytes(getattr(self, name))} {name}" for name in ("allocated", "stranded", "releasable"))
        left_out = f" ({empty} empty segments are not drawn)" if (empty := len(self.segments) - len(shown)) else ""
        return plots.draw_segments(_bars(shown), f"GPU {self.device}: {', '.join(totals)}{left_out}", path)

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


def _bars(segments: list[Segment]) -> list[tuple[str, Counter[str]]]:
    """Return the largest segments, each named for its largest owner, and one bar for all the others."""
    ordered = sorted(segments, key=lambda each: -each.size)
    bars = [(_label(each), _sizes(each)) for each in ordered[:_BARS]]
    if rest := ordered[_BARS:]:
        bars.append((f"{len(rest)} smaller segments", sum(map(_sizes, rest), Counter())))
    return bars


def _label(segment: Segment) -> str:
    name = segment.owners[0].name if segment.owners else "unnamed blocks" if segment.allocated else "empty"
    return name if len(name) <= 48 else f"{name[:22]}...{name[-23:]}"


def _sizes(segment: Segment) -> Counter[str]:
    sizes: Counter[str] = Counter(stranded=segment.stranded, releasable=segment.releasable, other=segment.allocated)
    for owner in segment.owners:
        sizes["other"] -= owner.nbytes
        sizes[owner.role] += owner.nbytes
    return sizes
