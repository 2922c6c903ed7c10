"""The picture of a `WatchReport`: memory by step, with a mark for each finding and remedy."""

from typing import Any

from ..errors import DeepSpeedCleanError
from .drawing import MIB, PathOrNone, check_path, new_figure
from .watch import WatchReport

_PANELS = {
    "GPU": {"reserved": "#D55E00", "peak_allocated": "#56B4E9", "allocated": "#0072B2"},
    "Host": {"rss": "#333333", "heap": "#009E73", "pinned": "#CC79A7"},
}


def draw(report: WatchReport, path: PathOrNone) -> Any:
    check_path(path)
    if not report.timeline:
        raise DeepSpeedCleanError("There is nothing to draw: no step has ended under the watch.")
    steps = [point.step for point in report.timeline]
    series = {
        name: [getattr(point, name) / MIB for point in report.timeline] for each in _PANELS.values() for name in each
    }
    panels = [title for title, colors in _PANELS.items() if any(any(series[name]) for name in colors)]
    marks = [(each.step, each.verdict) for each in report.findings] + [(a.step, "remedy") for a in report.actions[:1]]
    with new_figure(path, 1 + 2.4 * len(panels)) as figure:
        for axes, title in zip(figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0], panels, strict=True):
            for name, color in _PANELS[title].items():
                if max(series[name]) >= 1:
                    axes.plot(steps, series[name], color=color, label=name.replace("_", " "))
            for row, (step, label) in enumerate(marks):
                axes.axvline(step, color="#999999", linestyle=":")
                axes.text(step, 0.04 + 0.08 * row, f" {label}", transform=axes.get_xaxis_transform(), fontsize=9)
            axes.set(ylabel=f"{title}, MiB", ylim=(0, None))
            axes.spines[["top", "right"]].set_visible(False)
            axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=9)
        axes.set_xlabel("step")
        figure.suptitle(str(report).partition("\n")[0], fontsize=11)
    return figure
