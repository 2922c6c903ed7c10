"""The changes that `patch()` makes to DeepSpeed's classes: one file for each, and each with its undo."""

import functools
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager

import deepspeed

from ..errors import OptionError, warn
from . import (
    averaged_models,
    backward_release,
    balanced_stack,
    collectable,
    converted_experts,
    destroyed_group,
    failed_backward,
    failed_start,
    frozen_layers,
    full_destroy,
    gathered_blocks,
    generator_sync,
    master_weights,
    new_engines,
    pinned_buffers,
    plain_copies,
    pretrained_saves,
    process_groups,
    reference_sync,
    repacked_weights,
    saved_views,
    second_engine,
    sharded_edits,
    state_dicts,
    swap_folder,
    trainer_reuse,
    trainer_saves,
)

__all__ = ["FIXES", "patch", "patched", "unpatch"]

# A fix's name is its module's. Each observes an engine's construction from inside those before it.
_MODULES = (
    new_engines,
    collectable,
    process_groups,
    second_engine,
    balanced_stack,
    backward_release,
    failed_start,
    pinned_buffers,
    converted_experts,
    full_destroy,
    gathered_blocks,
    swap_folder,
    repacked_weights,
    trainer_reuse,
    frozen_layers,
    master_weights,
    sharded_edits,
    state_dicts,
    pretrained_saves,
    plain_copies,
    averaged_models,
    saved_views,
    trainer_saves,
    reference_sync,
    generator_sync,
    failed_backward,
    destroyed_group,
)
FIXES = {module.__name__.rpartition(".")[2]: module for module in _MODULES}

TESTED = ("0.14.5", "0.15.4", "0.16.9", "0.17.6", "0.18.9", "0.19.9", "0.20.4")

_undo = ExitStack()
_applied: list[str] = []
_skipped_by_user: frozenset[str] | None = None  # None while the user has not called `patch()`.
_open_blocks: set[object] = set()


def patch(*, skip: str | Collection[str] = ()) -> None:
    """Give every engine, existing ones too, `destroy(full=True)`, and stop the leaks.

    It can be repeated, and the last call decides what is skipped.

    Args:
        skip: The names of fixes to leave out, such as "pinned_buffers".
    """
    global _skipped_by_user
    names = [skip] if isinstance(skip, str) or not isinstance(skip, Collection) else list(skip)
    if unknown := [name for name in names if not isinstance(name, str) or name not in FIXES]:
        raise OptionError(f"There is no fix called {unknown[0]!r}. The fixes are {', '.join(sorted(FIXES))}.")
    _warn_once_if_untested()
    _apply([name for name in FIXES if name not in names])
    _skipped_by_user = frozenset(names)


def unpatch() -> None:
    """Undo `patch()`. Without one it does nothing."""
    global _skipped_by_user
    _skipped_by_user = None
    _apply(list(FIXES) if _open_blocks else [])


@contextmanager
def patched() -> Iterator[None]:
    """Switch the fixes on for this block, unless the user has chosen them with `patch()`."""
    _warn_once_if_untested()
    if _skipped_by_user is None:
        _apply(list(FIXES))
    _open_blocks.add(block := object())
    try:
        yield
    finally:
        _open_blocks.discard(block)
        if _skipped_by_user is None and not _open_blocks:
            _apply([])


def _apply(names: list[str]) -> None:
    """Have exactly these fixes on. Their order counts, so after a change all are applied anew."""
    if names != _applied:
        _applied.clear()
        _undo.close()
        with ExitStack() as undo:  # A fix that fails takes the earlier ones back.
            for name in names:
                FIXES[name].apply(undo)
            _undo.push(undo.pop_all())
        _applied.extend(names)


@functools.cache
def _warn_once_if_untested() -> None:
    if deepspeed.__version__.partition("+")[0] not in TESTED:
        warn(
            f"deepspeed_clean has not been tested with DeepSpeed {deepspeed.__version__}, only with "
            f"{', '.join(TESTED)}. It will carry on; run `deepspeed-clean check` to see whether it works."
        )
