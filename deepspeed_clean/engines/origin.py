"""When and where each engine was made."""

import itertools
import sys
import traceback
from pathlib import PurePath
from types import FrameType
from typing import Any, NamedTuple

from .._compat import anatomy
from . import tombstone

_ORIGIN = "_deepspeed_clean_origin"
_LIBRARIES = {"deepspeed", "deepspeed_clean", *sys.stdlib_module_names} - {"__main__"}

_numbers = itertools.count(1)


class Origin(NamedTuple):
    order: tuple[int, int]
    line: str | None  # As `file:line`. None if the engine was made without `patch()`.


def remember(engine: Any) -> None:
    """Call it from the engine's constructor."""
    callers = [(frame, line) for frame, line in traceback.walk_stack(sys._getframe()) if not _is_library(frame)]
    # The user's own line says more than a framework's.
    frame, line = next(itertools.chain((each for each in callers if not _is_installed(each[0])), callers), (None, 0))
    vars(engine)[_ORIGIN] = next(_numbers), frame and f"{frame.f_code.co_filename}:{line}"


def _is_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES


def _is_installed(frame: FrameType) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(PurePath(frame.f_code.co_filename).parts)


def of(engine: Any) -> Origin:
    record = tombstone.record_of(engine)
    if record is not None and record.unfinished is not None:  # The engine may have been emptied.
        return record.unfinished.origin  # type: ignore[no-any-return]
    number, line = vars(engine).get(_ORIGIN, (0, None))
    return Origin((number, anatomy.birth_order(engine)), line)


def order(engine: Any) -> tuple[int, int]:
    """Sorts engines from old to new, alike on every rank. Those with no hooks, made without `patch()`, tie."""
    return of(engine).order
