"""The pictures of the reports. matplotlib is imported only when one is drawn."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import DeepSpeedCleanError, OptionError
from .base import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PathOrNone = str | os.PathLike[str] | None
MIB = 2**20
_TALLEST = 40  # Inches.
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
_PANELS = {
    "GPU": {"reserved": "#D55E00", "peak_allocated": "#56B4E9", "allocated": "#0072B2"},
    "Host": {"rss": "#333333", "heap": "#009E73", "pinned": "#CC79A7"},
}


def check_path(path: PathOrNone) -> None:
    if path is not None and Path(path).suffix.lower() not in (".png", ".svg"):
        raise OptionError(f"The path must end in .png or .svg, not {str(path)!r}.")


@contextmanager
def _new_figure(path: PathOrNone, height: float) -> Iterator[Figure]:
    """Yield a figure that is saved at the end of the block, if there is a path."""
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure  # Not pyplot, which would keep every figure alive.
    except ImportError:
        raise DeepSpeedCleanError("Drawing needs matplotlib: pip install 'deepspeed-clean[plot]'.") from None
    with rc_context({"text.parse_math": False}):  # Users' names may have dollar signs.
        figure = Figure(figsize=(10, height), layout="constrained")
        yield figure
        if path is not None:
            figure.savefig(path, dpi=110)


def draw_segments(bars: Sequence[tuple[str, Counter[str]]], title: str, path: PathOrNone) -> Figure:
    """Draw a bar for each label, coloured by role."""
    with _new_figure(path, 1.6 + 0.26 * len(bars)) as figure:
        axes, left = figure.subplots(), [0.0] * len(bars)
        for part, style in _STYLES.items():
            widths = [sizes[part] / MIB for _, sizes in bars]
            if rows := [row for row, width in enumerate(widths) if width]:
                starts = [left[row] for row in rows]
                axes.barh(rows, [widths[row] for row in rows], left=starts, label=part.replace("_", " "), **style)
                left = [start + width for start, width in zip(left, widths, strict=True)]
        axes.set_yticks(range(len(bars)), [printable(label) for label, _ in bars], fontsize=8, parse_math=False)
        axes.set(xlabel="MiB", xlim=(0, 1.01 * max(left)), ylim=(len(bars) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
        figure.suptitle(title, fontsize=11)
        figure.legend(loc="outside lower center", ncols=5, frameon=False, fontsize=9)
    return figure


def draw_timeline(
    points: Sequence[Mapping[str, int]], marks: Sequence[tuple[int, str]], title: str, path: PathOrNone
) -> Figure:
    """Draw memory by step, with a labelled line at the step of each mark."""
    steps = [point["step"] for point in points]
    series = {name: [point[name] / MIB for point in points] for each in _PANELS.values() for name in each}
    panels = [panel for panel, colors in _PANELS.items() if any(any(series[name]) for name in colors)]
    with _new_figure(path, 1 + 2.4 * len(panels)) as figure:
        for axes, panel in zip(figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0], panels, strict=True):
            for name, color in _PANELS[panel].items():
                if max(series[name]) >= 1:
                    axes.plot(steps, series[name], color=color, label=name.replace("_", " "))
            for row, (step, label) in enumerate(marks):
                axes.axvline(step, color="#999999", linestyle=":")
                axes.text(step, 0.04 + 0.08 * row, f" {label}", transform=axes.get_xaxis_transform(), fontsize=9)
            axes.set(ylabel=f"{panel}, MiB", ylim=(0, None))
            axes.spines[["top", "right"]].set_visible(False)
            axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=9)
        axes.set_xlabel("step")
        figure.suptitle(title, fontsize=11)
    return figure


def draw_timelines(timelines: Mapping[str, Sequence[Mapping[str, int]]], path: PathOrNone) -> None:
    """Draw a panel for each counter, with a line for each name."""
    every = [point for points in timelines.values() for point in points]
    counters = [name for each in _PANELS.values() for name in each if any(point[name] for point in every)] or ["rss"]
    with _new_figure(path, 1 + 1.8 * len(counters)) as figure:
        panels = figure.subplots(len(counters), sharex=True, squeeze=False)[:, 0]
        for axes, counter in zip(panels, counters, strict=True):
            for points in timelines.values():
                axes.plot([point["step"] for point in points], [point[counter] / MIB for point in points])
            axes.set(ylabel=f"{counter.replace('_', ' ')}, MiB")
            axes.spines[["top", "right"]].set_visible(False)
        axes.set_xlabel("step")
        figure.legend(axes.lines, list(timelines), loc="outside lower center", ncols=4, frameon=False, fontsize=9)


def draw_sizes(sizes: Mapping[str, Mapping[str, int]], rows: Sequence[str], path: PathOrNone) -> None:
    """Draw a group of bars for each row, with a bar for each name."""
    with _new_figure(path, min(1.5 + 0.15 * len(rows) * (len(sizes) + 1), _TALLEST)) as figure:
        axes, height = figure.subplots(), 0.8 / len(sizes)
        for number, each in enumerate(sizes.values()):
            places = [row - 0.4 + (number + 0.5) * height for row in range(len(rows))]
            axes.barh(places, [each.get(row, 0) / MIB for row in rows], height)
        axes.set_yticks(range(len(rows)), list(map(printable, rows)), fontsize=9)
        axes.set(xlabel="MiB", ylim=(len(rows) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(
            [bars[0] for bars in axes.containers],
            list(sizes),
            loc="outside lower center",
            ncols=4,
            frameon=False,
            fontsize=9,
        )
