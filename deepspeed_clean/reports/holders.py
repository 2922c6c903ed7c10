"""The report of `find_holders()`."""

from typing import Literal

from .base import Record, printable

# Where a chain starts: at a variable of the program, in C++, or in a cycle that awaits collection.
HolderKind = Literal["python", "native", "garbage"]


class Holder(Record):
    """One chain of references."""

    kind: HolderKind
    path: str

    def __str__(self) -> str:
        return printable(self.path) + ", which is garbage that gc.collect() frees" * (self.kind == "garbage")


class HoldersReport(Record):
    """What keeps one thing alive, shortest chain first."""

    format_version: Literal[1] = 1
    subject: str
    holders: tuple[Holder, ...] = ()
    complete: bool = True  # False if the time ran out.
    seconds: float

    def __str__(self) -> str:
        lines = [f"{'Holders' if self.holders else 'Found no holder'} of {printable(self.subject)}"]
        lines += [f"  {holder}" for holder in self.holders]
        if not self.complete:
            lines.append(f"The search stopped after {self.seconds:.1f} s; there may be more. Pass a longer timeout.")
        return "\n".join(lines)
