"""Clearing the variables of a failed call, which its traceback keeps: activations, outputs and the engine itself."""

import contextlib
import gc
import sys
import traceback
from collections.abc import Collection, Iterator
from types import CellType, FrameType, TracebackType

from .._compat import pytorch


def clear_inside(own: Collection[int], packages: Collection[str]) -> None:
    """Start where one of the packages was handed an object with one of these ids. The caller's frames stay whole."""
    for trace in _tracebacks_at_hand():
        inside = False
        for frame, _ in traceback.walk_tb(trace):
            if inside := inside or _is_inside(frame, own, packages):
                with contextlib.suppress(RuntimeError):  # The frame is still running.
                    frame.clear()
                    pytorch.forget_call_arguments(frame)


def _tracebacks_at_hand() -> Iterator[TracebackType | None]:
    """Those of the exception being handled, of the last one that a notebook showed, and of their causes."""
    yield getattr(sys, "last_traceback", None)
    queue, seen = [sys.exc_info()[1], getattr(sys, "last_value", None)], set()
    for error in queue:
        if isinstance(error, BaseException) and id(error) not in seen:
            seen.add(id(error))
            yield error.__traceback__
            queue += [error.__cause__, error.__context__]


def _is_inside(frame: FrameType, own: Collection[int], packages: Collection[str]) -> bool:
    if str(frame.f_globals.get("__name__")).partition(".")[0] not in packages:
        return False
    # Not `f_locals`: up to Python 3.12 it makes a copy that outlives `frame.clear()`.
    held = gc.get_referents(frame)
    held += gc.get_referents(*(found for found in held if type(found) in (CellType, tuple)))
    return any(id(found) in own for found in held)
