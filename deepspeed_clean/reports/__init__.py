"""Reports: frozen records of numbers and strings, which print as a table and save as JSON."""

from .base import PLACES, ROLES, Place, Readings, Role, format_bytes, format_table
from .diagnosis import (
    CheckReport,
    CheckRun,
    EnginesReport,
    EngineState,
    Holder,
    HolderKind,
    HoldersReport,
    LiveEngine,
    MemoryReport,
)
from .segments import Owner, Segment, SegmentsReport
from .sleep import SleepReport
from .teardown import Placement, Survivor, TeardownReport
from .watch import Action, Finding, Peak, Phase, Point, Verdict, WatchReport

__all__ = [
    "PLACES",
    "ROLES",
    "Action",
    "CheckReport",
    "CheckRun",
    "EngineState",
    "EnginesReport",
    "Finding",
    "Holder",
    "HolderKind",
    "HoldersReport",
    "LiveEngine",
    "MemoryReport",
    "Owner",
    "Peak",
    "Phase",
    "Place",
    "Placement",
    "Point",
    "Readings",
    "Role",
    "Segment",
    "SegmentsReport",
    "SleepReport",
    "Survivor",
    "TeardownReport",
    "Verdict",
    "WatchReport",
    "format_bytes",
    "format_table",
]
