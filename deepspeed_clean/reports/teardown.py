"""The report of a teardown."""

from typing import Literal

from .base import Place, Readings, Record, Role, format_bytes, format_table, printable

Placement = Literal["device", "cpu", "rank0", "sharded", "discard"]

_SURVIVORS_SHOWN = 5


class Survivor(Record):
    """A storage of the engine's that something else still refers to."""

    name: str
    role: Role
    place: Place
    nbytes: int
    holder: str | None  # None if the search ran out of time.
    stranded: int  # Unused bytes in its segment of GPU memory, which cannot be returned while that is in use.

    def __str__(self) -> str:
        holder = f", held by {self.holder}" if self.holder else ""
        stranded = f"; its segment strands {format_bytes(self.stranded)}" if self.stranded else ""
        return printable(f"{self.name}, {format_bytes(self.nbytes)} ({self.role}, {self.place}){holder}{stranded}")


class TeardownReport(Record):
    """What one teardown did on this rank."""

    kind: Literal["teardown"] = "teardown"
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
            *(f"still referenced: {each}" for each in shown),
        ]
        if hidden:
            lines.append(f"still referenced: {len(hidden)} more, {format_bytes(sum(s.nbytes for s in hidden))}")
        lines += [f"failed: {printable(step)}" for step in self.failed_steps]
        lines += [f"note: {printable(note)}" for note in self.notes]
        return "\n".join(lines)
