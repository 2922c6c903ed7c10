"""Reports: frozen records of numbers and strings, which print as a table and save as JSON."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

Placement = Literal["device", "cpu", "rank0", "sharded", "discard"]
Place = Literal["device", "pinned", "host"]

_SURVIVORS_SHOWN = 5


def format_bytes(nbytes: float) -> str:
    """A size for people to read, such as `1.5 GiB`."""
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(nbytes) >= size:
            return f"{nbytes / size:,.1f} {unit}"
    return f"{nbytes:.0f} B"


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Align the rows: the first column to the left, the others to the right."""
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]).rstrip() for row in rows)


class Record(BaseModel):
    """Base of every report and of its parts."""

    model_config = ConfigDict(frozen=True)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Show a notebook what `print` shows."""
        printer.text(str(self))


class Readings(Record):
    """This process's memory at one moment, in bytes. The first three are zero without a GPU."""

    allocated: int
    reserved: int
    pinned: int
    rss: int


class Survivor(Record):
    """A storage of the engine's that something else still refers to."""

    name: str
    place: Place
    nbytes: int


class TeardownReport(Record):
    """What one teardown did on this rank."""

    format_version: Literal[1] = 1
    rank: int
    stage: int | None
    weights: Placement
    master: bool
    weights_bytes: int
    freed_bytes: int
    before: Readings
    after: Readings
    survivors: tuple[Survivor, ...] = ()
    failed_steps: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    seconds: float

    def __str__(self) -> str:
        subject = "model" if self.stage is None else f"ZeRO-{self.stage} engine"
        kind = "fp32 master weights" if self.master else "weights"
        readings = [
            (name, format_bytes(before), format_bytes(getattr(self.after, name)))
            for name, before in self.before
            if before or getattr(self.after, name)
        ]
        shown, hidden = self.survivors[:_SURVIVORS_SHOWN], self.survivors[_SURVIVORS_SHOWN:]
        lines = [
            f"Released {subject} on rank {self.rank} in {self.seconds:.2f} s: freed {format_bytes(self.freed_bytes)},"
            f" kept {format_bytes(self.weights_bytes)} of {kind} ({self.weights})",
            format_table([("", "before", "after"), *readings]),
            *(f"still referenced: {each.name}, {format_bytes(each.nbytes)} ({each.place})" for each in shown),
        ]
        if hidden:
            lines.append(f"still referenced: {len(hidden)} more, {format_bytes(sum(s.nbytes for s in hidden))}")
        lines += [f"failed: {step}" for step in self.failed_steps]
        lines += [f"note: {note}" for note in self.notes]
        return "\n".join(lines)


class CheckRun(Record):
    """One configuration, trained and destroyed several times in one process."""

    configuration: str
    patched: bool
    left_bytes: tuple[int, ...]
    weights_intact: bool


class CheckReport(Record):
    """The result of `deepspeed-clean check`."""

    format_version: Literal[1] = 1
    versions: dict[str, str]
    device: str
    weights_bytes: int
    limit_bytes: int
    runs: tuple[CheckRun, ...]
    passed: bool

    def __str__(self) -> str:
        cycles = range(1, len(self.runs[0].left_bytes) + 1)
        rows = [
            (
                run.configuration,
                "patched" if run.patched else "stock",
                *(f"{max(left, 0) / 2**20:.1f}" for left in run.left_bytes),
                "whole" if run.weights_intact else "not whole",
            )
            for run in self.runs
        ]
        limit = format_bytes(self.limit_bytes)
        verdict = (
            f"PASSED: every patched cycle left at most {limit}, and the trained weights."
            if self.passed
            else f"FAILED: a patched cycle left more than {limit}, or did not return the trained weights."
        )
        return "\n".join(
            [
                ", ".join(f"{name} {version}" for name, version in self.versions.items()),
                f"Device: {self.device}. Model: {format_bytes(self.weights_bytes)} of weights.",
                "",
                "MiB that each cycle left beyond the weights, with engine, optimizer and loss still referenced:",
                format_table([("configuration", "teardown", *(f"cycle {n}" for n in cycles), "weights"), *rows]),
                "",
                verdict,
            ]
        )
