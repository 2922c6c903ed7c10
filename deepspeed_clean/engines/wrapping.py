"""Replacing an attribute of DeepSpeed's with a wrapper, and undoing that."""

import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType
from typing import Any

import wrapt

from .._compat import process
from ..errors import DeepSpeedCleanError

_inactive: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()


def wrap(undo: ExitStack, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Until `undo` closes, calls to `owner.name` go to `wrapper(original, *args, **kwargs)`."""
    slots = process.slots_of(owner, name)
    if slots[0] not in vars(owner):
        raise DeepSpeedCleanError(f"This release of DeepSpeed is not supported: it has no {owner.__name__}.{name}.")
    original = vars(owner)[slots[0]]
    active = True

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if active else original(*args, **kwargs)

    def restore() -> None:
        # If someone has wrapped the replacement in turn, it stays in their chain and only passes calls on.
        nonlocal active
        active, beneath = False, original
        _inactive.add(replacement)
        while type(beneath) is FunctionType and beneath in _inactive:  # Or they would pile up, run after run.
            beneath = vars(beneath)["__wrapped__"]
        for slot in slots:
            if vars(owner).get(slot) is replacement:
                setattr(owner, slot, beneath)

    setattr(owner, slots[0], replacement)
    undo.callback(restore)


def apply_on_import(undo: ExitStack, name: str, apply: Callable[[ExitStack, Any], None]) -> None:
    """Call `apply(undo, module)` once that module is imported, unless `undo` has closed by then."""
    wanted = [undo.enter_context(ExitStack())]
    undo.callback(wanted.clear)  # An import hook cannot be taken back.

    def hook(module: Any) -> None:
        for late in wanted:
            apply(late, module)

    wrapt.register_post_import_hook(hook, name)
