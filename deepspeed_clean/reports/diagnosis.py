"""The reports of `memory_report()`, `find_holders()`, `live_engines()` and `deepspeed-clean check`."""

from collections.abc import Iterator
from typing import Literal

from .base import PLACES, Place, Readings, Record, Role, format_bytes, format_table, printable

# Where a chain starts: at a variable of the program, in C++, or in a cycle that awaits collection.
HolderKind = Literal["python", "native", "garbage"]

EngineState = Literal["starting", "failed", "running", "stopped", "orphaned", "releasing"]


class MemoryReport(Record):
    """The bytes that engines and their models hold. Each storage counts once."""

    kind: Literal["memory"] = "memory"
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


class Holder(Record):
    """One chain of references."""

    kind: HolderKind
    path: str

    def __str__(self) -> str:
        return printable(self.path) + (", which is garbage that gc.collect() frees" if self.kind == "garbage" else "")


class HoldersReport(Record):
    """What keeps one thing alive, shortest chain first."""

    kind: Literal["holders"] = "holders"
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


class LiveEngine(Record):
    kind: str  # The name of the engine's class.
    model: str | None  # The name of the model's class.
    stage: int
    state: EngineState
    nbytes: int  # With its model's. What two engines share counts for both.
    made_at: str | None  # As `file:line`. None if it was made without `patch()`.


class EnginesReport(Record):
    """This rank's engines that have not been released, oldest first. It has their length, and iterates over them."""

    kind: Literal["engines"] = "engines"
    format_version: Literal[1] = 1
    rank: int
    engines: tuple[LiveEngine, ...]

    def __len__(self) -> int:
        return len(self.engines)

    def __iter__(self) -> Iterator[LiveEngine]:  # type: ignore[override]
        return iter(self.engines)

    def __str__(self) -> str:
        title = f"{len(self)} live engine{'s' * (len(self) != 1)} on rank {self.rank}"
        rows = [
            (each.model or "-", f"ZeRO-{each.stage}", each.state, format_bytes(each.nbytes), each.made_at or "unknown")
            for each in self.engines
        ]
        return f"{title}\n{format_table([('model', 'stage', 'state', 'size', 'made at'), *rows])}" if rows else title


class CheckRun(Record):
    """One configuration, trained and destroyed several times in one process."""

    configuration: str
    patched: bool
    left_bytes: tuple[int, ...]
    weights_intact: bool


class CheckReport(Record):
    """The result of `deepspeed-clean check`."""

    kind: Literal["check"] = "check"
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
