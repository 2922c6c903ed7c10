"""The picture of a `SegmentsReport`: a bar for each segment, coloured by role."""

from collections import Counter
from typing import Any

from ..errors import DeepSpeedCleanError
from .base import format_bytes
from .drawing import MIB, PathOrNone, check_path, new_figure
from .segments import Segment, SegmentsReport

_BARS = 24
# Okabe and Ito's palette, which colour-blind readers can tell apart.
_STYLES: dict[str, dict[str, Any]] = {
    "weights": {"color": "#0072B2"},
    "master_weights": {"color": "#56B4E9"},
    "optimizer_state": {"color": "#009E73"},
    "gradients": {"color": "#E69F00"},
    "buckets": {"color": "#F0E442"},
    "gathered_parameters": {"color": "#CC79A7"},
    "offload_buffers": {"color": "#8C6D31"},
    "other": {"color": "#333333"},
    "stranded": {"color": "white", "edgecolor": "#D55E00", "hatch": "////", "linewidth": 0.6},
    "releasable": {"color": "#DDDDDD"},
}


def draw(report: SegmentsReport, path: PathOrNone) -> Any:
    check_path(path)
    if not report.segments:
        raise DeepSpeedCleanError(f"There are no segments to draw: {report.reason or 'the allocator holds none'}.")
    # After a backward pass most segments are empty, and would crowd out those that tell something.
    shown = [each for each in report.segments if each.releasable < each.size] or list(report.segments)
    bars = _bars(shown)
    with new_figure(path, 1.6 + 0.26 * len(bars)) as figure:
        axes, left = figure.subplots(), [0.0] * len(bars)
        for part, style in _STYLES.items():
            widths = [sizes[part] / MIB for _, sizes in bars]
            if rows := [row for row, width in enumerate(widths) if width]:
                starts = [left[row] for row in rows]
                axes.barh(rows, [widths[row] for row in rows], left=starts, label=part.replace("_", " "), **style)
                left = [start + width for start, width in zip(left, widths, strict=True)]
        axes.set_yticks(range(len(bars)), [label for label, _ in bars], fontsize=8, parse_math=False)
        axes.set(xlabel="MiB", xlim=(0, 1.01 * max(left)), ylim=(len(bars) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
        totals = (f"{format_bytes(getattr(report, name))} {name}" for name in ("allocated", "stranded", "releasable"))
        empty = len(report.segments) - len(shown)
        left_out = f" ({empty} empty segments are not drawn)" if empty else ""
        figure.suptitle(f"GPU {report.device}: {', '.join(totals)}{left_out}", fontsize=11)
        figure.legend(loc="outside lower center", ncols=5, frameon=False, fontsize=9)
    return figure


def _bars(segments: list[Segment]) -> list[tuple[str, Counter[str]]]:
    """The largest segments, each named for its largest owner, and one bar for all the others."""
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
