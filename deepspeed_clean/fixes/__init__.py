"""The changes that `patch()` makes to DeepSpeed's classes: one file for each, and each with its undo."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .._compat import releases
from . import (
    balanced_stack,
    collectable,
    construction,
    failed_start,
    full_destroy,
    gathered_blocks,
    new_engines,
    process_groups,
    successor,
    swap_folder,
    trainer_reuse,
)

__all__ = ["patch", "patched", "unpatch"]

# Where they watch an engine's construction, each runs inside those before it.
_FIXES = (
    construction,
    new_engines,
    collectable,
    process_groups,
    successor,
    balanced_stack,
    failed_start,
    full_destroy,
    gathered_blocks,
    swap_folder,
    trainer_reuse,
)

_undo: ExitStack | None = None
_wanted_by: set[object] = set()  # The user, and each open `patched` block.
_USER = object()


def patch() -> None:
    """Give every engine, existing ones too, `destroy(full=True)`, and stop the leaks. It can be repeated."""
    releases.warn_once_if_untested()
    _acquire(_USER)


def unpatch() -> None:
    """Undo `patch()`. Without one it does nothing."""
    _let_go(_USER)


@contextmanager
def patched() -> Iterator[None]:
    """The fixes are on inside this block, and afterwards as the user has asked."""
    block = object()
    releases.warn_once_if_untested()
    _acquire(block)
    try:
        yield
    finally:
        _let_go(block)


def _acquire(holder: object) -> None:
    global _undo
    if _undo is None:
        with ExitStack() as undo:  # A fix that fails takes the earlier ones back.
            for fix in _FIXES:
                fix.apply(undo)
            _undo = undo.pop_all()
    _wanted_by.add(holder)


def _let_go(holder: object) -> None:
    global _undo
    _wanted_by.discard(holder)
    if _undo is not None and not _wanted_by:
        undo, _undo = _undo, None
        undo.close()
