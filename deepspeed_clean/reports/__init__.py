"""Reports: frozen records of numbers and strings, which print as a table and save as JSON."""

from .base import PLACES, ROLES, Place, Readings, Role, format_bytes, format_table
from .check import CheckReport, CheckRun
from .holders import Holder, HolderKind, HoldersReport
from .roles import MemoryReport
from .segments import Owner, Segment, SegmentsReport
from .teardown import Placement, Survivor, TeardownReport

__all__ = [
    "PLACES",
    "ROLES",
    "CheckReport",
    "CheckRun",
    "Holder",
    "HolderKind",
    "HoldersReport",
    "MemoryReport",
    "Owner",
    "Place",
    "Placement",
    "Readings",
    "Role",
    "Segment",
    "SegmentsReport",
    "Survivor",
    "TeardownReport",
    "format_bytes",
    "format_table",
]
