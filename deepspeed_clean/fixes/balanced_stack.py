"""Keeps ZeRO-3's stack of running modules from growing, and from keeping models alive."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from deepspeed.runtime.engine import DeepSpeedEngine

from .._compat import module_stack
from ..engine import registry
from ..engine.events import CONSTRUCTION, MethodCall, wrap
from ..engine.view import Engine, State


def apply(undo: ExitStack) -> None:
    for engine in registry.find(State.RUNNING):
        _balance(engine)
    CONSTRUCTION.observe(undo, _around_construction)
    for name in ("forward", "backward"):
        wrap(undo, DeepSpeedEngine, name, _unwinding)


@contextmanager
def _around_construction(call: MethodCall) -> Iterator[None]:
    yield
    _balance(call.engine)


def _balance(engine: Engine) -> None:
    offload = engine.offload
    if offload is not None and not module_stack.is_weakened(offload):
        module_stack.weaken_root(offload)
        module_stack.pop_on_error(offload)


def _unwinding(original: Callable[..., object], engine: DeepSpeedEngine, /, *args: object, **kwargs: object) -> object:
    """Unwind the stack after a KeyboardInterrupt, for which PyTorch runs no hook at all."""
    depth = module_stack.depth()
    try:
        return original(engine, *args, **kwargs)
    except KeyboardInterrupt:
        module_stack.unwind_to(depth)
        module_stack.end_forward(engine.module)
        raise
