"""Lets an engine go on after `zero_grad()`, when a backward pass has raised at the same point on every rank.

DeepSpeed leaves such a pass's gradients in its buckets and marked as reduced, and asserts in the next one.
"""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from deepspeed.runtime.engine import DeepSpeedEngine

from .._compat import autograd, methods, passes, pytorch
from ..engine.events import wrap
from ..engine.view import Engine
from ..recovery import rewinding

_trained: weakref.WeakSet[DeepSpeedEngine] = weakref.WeakSet()  # An optimizer does not know its engine.


def apply(undo: ExitStack) -> None:
    wrap(undo, DeepSpeedEngine, "backward", _backward)
    if methods.BACKWARD_START != "backward":
        wrap(undo, DeepSpeedEngine, methods.BACKWARD_START, _start_backward)
    wrap(undo, DeepSpeedEngine, "zero_grad", _zero_grad)
    for kind in passes.ZERO_OPTIMIZERS:
        wrap(undo, kind, "zero_grad", _zero_optimizers_grad)


def _backward(original: Callable[..., object], raw: DeepSpeedEngine, /, *args: object, **kwargs: object) -> object:
    notes = Engine(raw).bookkeeping
    notes.is_in_backward = False
    _trained.add(raw)
    try:
        return original(raw, *args, **kwargs)
    except BaseException:
        notes.is_in_backward = True
        raise


def _start_backward(
    original: Callable[..., object], raw: DeepSpeedEngine, /, *args: object, **kwargs: object
) -> object:
    """Notice a failure in `loss.backward()` too."""
    if pytorch.is_backward_running():
        notes = Engine(raw).bookkeeping
        notes.is_in_backward = True
        _trained.add(raw)
        autograd.at_end_of_backward(partial(setattr, notes, "is_in_backward", False))
    return original(raw, *args, **kwargs)


def _zero_grad(original: Callable[..., object], raw: DeepSpeedEngine, /, *args: object, **kwargs: object) -> object:
    _abandon_failed_pass(Engine(raw))
    return original(raw, *args, **kwargs)


def _zero_optimizers_grad(
    original: Callable[..., object], optimizer: object, /, *args: object, **kwargs: object
) -> object:
    for engine in map(Engine, list(_trained)):
        if engine.bookkeeping.is_in_backward and engine.raw.optimizer is optimizer:
            _abandon_failed_pass(engine)
    return original(optimizer, *args, **kwargs)


def _abandon_failed_pass(engine: Engine) -> None:
    if engine.bookkeeping.is_in_backward and not pytorch.is_backward_running() and passes.can_be_abandoned(engine.raw):
        rewinding.abandon_in_step(engine)
