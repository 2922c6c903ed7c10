"""The changes that `patch()` makes to DeepSpeed's classes: one file for each, and each with its undo."""

import functools
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import deepspeed

from ..errors import DeepSpeedCleanWarning
from . import (
    backward_release,
    balanced_stack,
    collectable,
    converted_experts,
    empty_saves,
    failed_start,
    full_destroy,
    gathered_blocks,
    new_engines,
    pinned_buffers,
    process_groups,
    repacked_weights,
    successor,
    swap_folder,
    trainer_reuse,
)

__all__ = ["patch", "patched", "unpatch"]

# Each of these observes an engine's construction from inside those before it.
_NESTED = (
    new_engines,
    collectable,
    process_groups,
    successor,
    balanced_stack,
    backward_release,
    failed_start,
    pinned_buffers,
)
_OF_OTHER_LIBRARIES = (repacked_weights, trainer_reuse)
_FIXES = (*_NESTED, converted_experts, empty_saves, full_destroy, gathered_blocks, swap_folder, *_OF_OTHER_LIBRARIES)

TESTED = ("0.14.5", "0.15.4", "0.16.9", "0.17.6", "0.18.9", "0.19.9", "0.20.4")  # Nothing else depends on versions.

_undo: ExitStack | None = None
_wanted_by: set[object] = set()  # The user, and each open `patched` block.
_USER = object()


def patch() -> None:
    """Give every engine, existing ones too, `destroy(full=True)`, and stop the leaks. It can be repeated."""
    _acquire(_USER)


def unpatch() -> None:
    """Undo `patch()`. Without one it does nothing."""
    _let_go(_USER)


@contextmanager
def patched() -> Iterator[None]:
    """The fixes are on inside this block, and afterwards as the user has asked."""
    block = object()
    _acquire(block)
    try:
        yield
    finally:
        _let_go(block)


def _acquire(holder: object) -> None:
    global _undo
    _warn_once_if_untested()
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


@functools.cache
def _warn_once_if_untested() -> None:
    if deepspeed.__version__.partition("+")[0] not in TESTED:
        warnings.warn(
            f"deepspeed_clean has not been tested with DeepSpeed {deepspeed.__version__}, only with "
            f"{', '.join(TESTED)}. It will carry on; run `deepspeed-clean check` to see whether it works.",
            DeepSpeedCleanWarning,
            stacklevel=4,
        )
