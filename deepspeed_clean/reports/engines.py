"""The report of `live_engines()`."""

from collections.abc import Iterator
from typing import Literal

from .base import Record, format_bytes, format_table

EngineState = Literal["starting", "failed", "running", "stopped", "orphaned", "releasing"]


class LiveEngine(Record):
    kind: str  # The name of the engine's class.
    model: str | None  # The name of the model's class.
    stage: int
    state: EngineState
    nbytes: int  # With its model's. What two engines share counts for both.
    made_at: str | None  # As `file:line`. None if it was made without `patch()`.


class EnginesReport(Record):
    """This rank's engines that have not been released, oldest first. It has their length, and iterates over them."""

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
