"""Opening a saved report of any kind."""

import json
from pathlib import Path

import pydantic

from ..errors import OptionError
from .base import Record, format_bytes
from .diagnosis import CheckReport, EnginesReport, HoldersReport, MemoryReport
from .segments import SegmentsReport
from .sleep import SleepReport
from .teardown import TeardownReport
from .watch import WatchReport

LARGEST = 64 * 2**20
_NEWEST_FORMAT = 1

# Reports up to 019d48e do not name their kind. Each of these fields is in no kind that comes after it here.
_BY_FIELD: dict[str, type[Record]] = {
    "freed_bytes": TeardownReport,
    "moved": SleepReport,
    "verdict": WatchReport,
    "runs": CheckReport,
    "subject": HoldersReport,
    "roles": MemoryReport,
    "engines": EnginesReport,
    "path": SegmentsReport,
}
_BY_KIND = {report.model_fields["kind"].default: report for report in _BY_FIELD.values()}


def _integer(digits: str) -> int:
    if abs(number := int(digits)) >= 2**64:
        raise ValueError("a number has over 64 bits")
    return number


def read(path: Path) -> Record:
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST + 1)
    except OSError as error:
        raise OptionError(f"{path} cannot be read: {error.strerror}.") from None
    if len(content) > LARGEST:
        raise OptionError(f"{path} is over {format_bytes(LARGEST)}, the limit for a report.")
    try:
        fields = json.loads(content, parse_int=_integer)
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{path} is cut short, or is not JSON: {error}.") from None

    version = fields.get("format_version") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > _NEWEST_FORMAT:
        raise OptionError(f"{path} has format version {version}. Upgrade deepspeed-clean to open it.")
    if version is not None and "kind" in fields:
        if (kind := _BY_KIND.get(str(fields["kind"]))) is None:
            raise OptionError(f"{path} is a report of an unknown kind. Upgrade deepspeed-clean to open it.")
    elif version is None or (kind := next((each for name, each in _BY_FIELD.items() if name in fields), None)) is None:
        raise OptionError(f"{path} is JSON, but no report that model_dump_json() saved.")
    try:
        str(report := kind.model_validate(fields))  # Fields can be valid, and yet not fit together.
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise OptionError(f"{path} is a damaged {kind.__name__}: {place}: {first['msg']}.") from None
    except (LookupError, OverflowError, StopIteration, ValueError):
        raise OptionError(f"{path} is a damaged {kind.__name__}: its fields do not fit together.") from None
    return report
