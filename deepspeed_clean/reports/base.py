"""What all reports share."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict

Place = Literal["device", "pinned", "host"]
Role = Literal[
    "weights",
    "master_weights",
    "optimizer_state",
    "gradients",
    "buckets",
    "gathered_parameters",
    "offload_buffers",
    "other",
]
PLACES: tuple[Place, ...] = get_args(Place)
ROLES: tuple[Role, ...] = get_args(Role)


def format_bytes(nbytes: float) -> str:
    """Return a size for people to read, such as `1.5 GiB`."""
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(nbytes) >= size:
            return f"{nbytes / size:,.1f} {unit}"
    return f"{nbytes:.0f} B"


def printable(text: str) -> str:
    """Return the text with escapes for the characters that a terminal would act on."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Align the rows: the first column to the left, the others to the right."""
    rows = [list(map(printable, row)) for row in rows]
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
