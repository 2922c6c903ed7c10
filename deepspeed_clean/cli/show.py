"""`deepspeed-clean show`: saved reports, printed or drawn, and several of one kind side by side."""

from collections.abc import Sequence
from pathlib import Path

from .. import reports
from ..errors import OptionError
from ..reports import format_bytes, format_table, plots, saved
from ..reports.base import Record, printable


def run(paths: Sequence[Path], plot: Path | None) -> str:
    plots.check_path(plot)
    opened = {printable(str(path)): saved.read(path) for path in paths}
    (first_name, first), *others = opened.items()
    for name, report in others:
        if type(report) is not type(first):
            kinds = f"{first_name} is a {type(first).__name__} and {name} is a {type(report).__name__}"
            raise OptionError(f"{kinds}. Show one kind at a time.")
    sizes = {name: _sizes(report) for name, report in opened.items()}
    rows = list(dict.fromkeys(row for each in sizes.values() for row, nbytes in each.items() if nbytes))
    if plot is not None:
        try:
            _draw(opened, sizes, rows, plot)
        except OSError as error:
            raise OptionError(f"{plot} cannot be written: {error.strerror}.") from None

    parts = [f"{name}:\n{report}" for name, report in opened.items()] if others else [str(first)]
    if others and rows:
        table = [(row, *(format_bytes(each[row]) if row in each else "-" for each in sizes.values())) for row in rows]
        parts.append(format_table([("", *sizes), *table]))
    return "\n".join(map(printable, "\n\n".join(parts).split("\n")))


def _draw(opened: dict[str, Record], sizes: dict[str, dict[str, int]], rows: list[str], path: Path) -> None:
    first, *others = opened.values()
    timelines = {name: list(map(dict, getattr(report, "timeline", ()))) for name, report in opened.items()}
    segments = getattr(first, "segments", ())
    if not others and (isinstance(first, reports.WatchReport) or segments):
        first.plot(path)  # type: ignore[attr-defined]
    elif any(timelines.values()):
        plots.draw_timelines(timelines, path)
    elif rows:
        plots.draw_sizes(sizes, rows, path)
    else:
        raise OptionError(f"This {type(first).__name__} has no sizes to draw.")


def _sizes(report: Record) -> dict[str, int]:
    """Return what is worth comparing between ranks, in bytes."""
    match report:
        case reports.TeardownReport():
            after = {f"{name} after": nbytes for name, nbytes in report.after}
            left = sum(each.nbytes for each in report.survivors)
            return {"freed": report.freed_bytes, "weights": report.weights_bytes, "still referenced": left} | after
        case reports.MemoryReport():
            return {str(role): nbytes for role, nbytes in report.roles.items()} | {"total": report.total}
        case reports.SleepReport():
            return {str(role): nbytes for role, nbytes in report.moved.items()} | {"moved": report.moved_bytes}
        case reports.SegmentsReport():
            names = ("reserved", "allocated", "releasable", "stranded", "outside")
            return {name: getattr(report, name) for name in names}
        case reports.EnginesReport():
            return {f"{number}: {each.model or each.kind}": each.nbytes for number, each in enumerate(report, 1)}
        case reports.CheckReport():
            sides = ("stock", "patched")
            return {f"{run.configuration}, {sides[run.patched]}": max([0, *run.left_bytes]) for run in report.runs}
        case reports.WatchReport():
            counters = [name for name in reports.Point.model_fields if name != "step" and report.timeline]
            highest = {f"highest {name}": max(getattr(point, name) for point in report.timeline) for name in counters}
            highest["peak inside a step"] = max((peak.nbytes for peak in report.peaks), default=0)
            return {"growth per step": sum(each.bytes_per_step for each in report.findings)} | highest
    return {}
