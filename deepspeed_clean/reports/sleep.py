"""The report of `sleep()`."""

from typing import Literal

from .base import ROLES, Readings, Record, Role, format_bytes, format_table, printable


class SleepReport(Record):
    """The bytes that one call moved on this rank, and those that it could have moved and left."""

    kind: Literal["sleep"] = "sleep"
    format_version: Literal[1] = 1
    rank: int
    moved: dict[Role, int]
    kept: dict[Role, int]
    folder: str | None
    before: Readings
    after: Readings
    in_driver: int | None = None  # What the GPU's driver still counts for the process, if it says.
    notes: tuple[str, ...] = ()
    seconds: float

    @property
    def moved_bytes(self) -> int:
        return sum(self.moved.values())

    def __str__(self) -> str:
        sizes = ((role, self.moved.get(role), self.kept.get(role)) for role in ROLES)
        rows = [(role, *(format_bytes(n) if n else "-" for n in row)) for role, *row in sizes if any(row)]
        size = format_bytes(self.moved_bytes)
        place = "host memory" if self.folder is None else printable(self.folder)
        return "\n".join(
            [
                f"Asleep on rank {self.rank} after {self.seconds:.2f} s: moved {size} to {place}",
                *([format_table([("", "moved", "kept"), *rows])] if rows else []),
                *([f"The driver still counts {format_bytes(self.in_driver)}"] if self.in_driver else []),
                *(f"note: {printable(note)}" for note in self.notes),
            ]
        )
