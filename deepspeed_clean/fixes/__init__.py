"""The changes that `patch()` makes to DeepSpeed's classes: one file for each, and each with its undo."""

from contextlib import ExitStack

from . import full_destroy, new_engines

__all__ = ["patch", "unpatch"]

_FIXES = (new_engines, full_destroy)

_undo: ExitStack | None = None


def patch() -> None:
    """Give every engine, existing ones too, `destroy(full=True)`. Calling it again does nothing."""
    global _undo
    if _undo is None:
        with ExitStack() as undo:  # A fix that fails takes the earlier ones back.
            for fix in _FIXES:
                fix.apply(undo)
            _undo = undo.pop_all()


def unpatch() -> None:
    """Undo `patch()`. Without one it does nothing."""
    global _undo
    if _undo is not None:
        undo, _undo = _undo, None
        undo.close()
