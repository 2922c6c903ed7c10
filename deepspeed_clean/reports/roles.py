"""The report of `memory_report()`."""

from typing import Literal

from .base import PLACES, Place, Readings, Record, Role, format_bytes, format_table


class MemoryReport(Record):
    """The bytes that engines and their models hold. Each storage counts once."""

    format_version: Literal[1] = 1
    engines: int
    roles: dict[Role, int]
    places: dict[Role, dict[Place, int]]
    ranks: dict[int, int]  # Each rank's total.
    process: Readings

    @property
    def total(self) -> int:
        return sum(self.roles.values())

    def __str__(self) -> str:
        rows = {str(role): [row[place] for place in PLACES] for role, row in self.places.items() if self.roles[role]}
        rows["total"] = [sum(row[place] for row in self.places.values()) for place in PLACES]
        table = [(name, *(format_bytes(n) if n else "-" for n in (*row, sum(row)))) for name, row in rows.items()]
        ranks = f"{len(self.ranks)} ranks" if len(self.ranks) > 1 else f"rank {next(iter(self.ranks))}"
        return "\n".join(
            [
                f"Memory of {self.engines} engine{'s' * (self.engines != 1)} on {ranks}",
                format_table([("", *PLACES, "total"), *table]),
                "process: " + ", ".join(f"{name} {format_bytes(nbytes)}" for name, nbytes in self.process if nbytes),
            ]
        )
