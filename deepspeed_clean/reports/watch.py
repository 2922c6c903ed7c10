"""The report of `watch()`."""

import os
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from ..errors import DeepSpeedCleanError
from . import plots
from .base import Record, Role, format_bytes, printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Verdict = Literal[
    "steady",
    "live-tensors",
    "garbage-cycles",
    "fragmentation",
    "gathered-parameters",
    "pinned-cache",
    "host-heap",
    "page-cache",
]
Phase = Literal["forward", "backward", "step", "between steps", "checkpoint"]


class Finding(Record):
    """One cause of growth on one rank."""

    verdict: Verdict
    rank: int
    step: int  # When it was found.
    nbytes: int
    bytes_per_step: int
    phase: Phase | None  # Where the memory was allocated, if that could be told.
    holder: str | None
    steps_left: int | None  # None if it will not exhaust memory.
    cured: bool = False
    advice: str

    def __str__(self) -> str:
        where = {None: "", "between steps": ", between steps"}.get(self.phase, f", in {self.phase}")
        rate = f", {format_bytes(self.bytes_per_step)} per step" if self.bytes_per_step else ""
        lines = [f"{self.verdict}: {format_bytes(self.nbytes)} on rank {self.rank}{rate}{where}"]
        if self.cured:
            return f"{lines[0]}; cured"
        if self.holder is not None:
            lines.append(f"  held by {printable(self.holder)}")
        if self.steps_left is not None:
            lines.append(f"  At this rate memory runs out in about {self.steps_left:,} steps.")
        return "\n".join([*lines, *textwrap.wrap(self.advice, 110, initial_indent="  ", subsequent_indent="  ")])


class Action(Record):
    """Something that `remedy=True` did."""

    rank: int
    step: int  # The first time.
    what: str
    times: int

    def __str__(self) -> str:
        when = f"at step {self.step}" if self.times == 1 else f"{self.times} times from step {self.step}"
        return f"remedy on rank {self.rank}, {when}: {self.what}"


class Peak(Record):
    """The most that one rank had in use inside a step, on the device that trains."""

    rank: int
    step: int
    phase: Phase
    nbytes: int
    roles: dict[Role, int]  # The rest is activations, temporaries and tensors that are not the engine's.
    allowed: dict[Role, int]  # By the configuration, for the roles that it limits.

    def __str__(self) -> str:
        sizes = [*self.roles.items(), ("activations and other tensors", self.nbytes - sum(self.roles.values()))]
        limits = {str(role): f" (the configuration allows {format_bytes(n)})" for role, n in self.allowed.items()}
        parts = sorted(filter(lambda part: part[1] >= self.nbytes / 200, sizes), key=lambda part: -part[1])
        where = "between steps" if self.phase == "between steps" else f"in {self.phase}"
        lines = [f"peak: {format_bytes(self.nbytes)} on rank {self.rank}, {where}, at step {self.step}"]
        lines += [f"  {name} {format_bytes(size)}{limits.get(name, '')}" for name, size in parts]
        if self.roles.get("gathered_parameters", 0) > self.allowed.get("gathered_parameters", self.nbytes):
            lines.append("  ZeRO-3 keeps more weights whole than it should. In backward, patch() usually cures that.")
        return "\n".join(lines)


class Point(Record):
    """Bytes at the end of a step. In a long run a point stands for several steps, and has the highest of each."""

    step: int
    allocated: int
    peak_allocated: int
    reserved: int
    pinned: int
    heap: int
    rss: int


class WatchReport(Record):
    """What grew during training, largest first. The verdict and the properties are those of the largest finding."""

    kind: Literal["watch"] = "watch"
    format_version: Literal[1] = 1
    verdict: Verdict
    steps: int
    ranks: tuple[int, ...]
    findings: tuple[Finding, ...] = ()
    actions: tuple[Action, ...] = ()
    notes: tuple[str, ...] = ()
    peaks: tuple[Peak, ...] = ()  # One for each rank, from the third step on.
    timeline: tuple[Point, ...] = ()  # Of the rank that made the report.

    @property
    def bytes_per_step(self) -> int:
        return self.findings[0].bytes_per_step if self.findings else 0

    @property
    def phase(self) -> Phase | None:
        return self.findings[0].phase if self.findings else None

    @property
    def holder(self) -> str | None:
        return self.findings[0].holder if self.findings else None

    @property
    def steps_left(self) -> int | None:
        return self.findings[0].steps_left if self.findings else None

    @property
    def advice(self) -> str | None:
        return self.findings[0].advice if self.findings else None

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw the timeline, save it if a .png or .svg path is given, and return the matplotlib figure."""
        plots.check_path(path)
        if not self.timeline:
            raise DeepSpeedCleanError("There is nothing to draw: no step has ended under the watch.")
        marks = [*((f.step, f.verdict) for f in self.findings), *((a.step, "remedy") for a in self.actions[:1])]
        return plots.draw_timeline(list(map(dict, self.timeline)), marks, str(self).partition("\n")[0], path)

    def __str__(self) -> str:
        ranks = f"{len(self.ranks)} ranks" if len(self.ranks) > 1 else f"rank {self.ranks[0]}"
        title = f"Memory over {self.steps:,} step{'s' * (self.steps != 1)} on {ranks}: {self.verdict}"
        highest = sorted(self.peaks, key=lambda peak: peak.nbytes)[-1:]
        notes = (f"note: {printable(note)}" for note in self.notes)
        return "\n".join([title, *map(str, (*self.findings, *self.actions, *highest)), *notes])


def verdict_of(findings: Sequence[Finding]) -> Verdict:
    """Return the verdict of findings that are sorted, largest first."""
    return findings[0].verdict if findings else "steady"


def merged(each_ranks: Sequence[WatchReport]) -> WatchReport:
    """Return what every rank has found, with the first one's steps and no timeline."""
    findings = sorted((each for report in each_ranks for each in report.findings), key=lambda each: -each.nbytes)
    return WatchReport(
        verdict=verdict_of(findings),
        steps=each_ranks[0].steps,
        ranks=tuple(report.ranks[0] for report in each_ranks),
        findings=tuple(findings),
        actions=tuple(action for report in each_ranks for action in report.actions),
        peaks=tuple(peak for report in each_ranks for peak in report.peaks),
        notes=tuple(f"Rank {report.ranks[0]}: {note}" for report in each_ranks for note in report.notes),
    )
