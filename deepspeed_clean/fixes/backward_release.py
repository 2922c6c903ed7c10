"""Has ZeRO-3 release a layer's weights when the backward pass is through with it, and not when that pass ends."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from torch import nn

from .._compat import coordinator
from ..engine import registry
from ..engine.events import CONSTRUCTION, MethodCall, wrap
from ..engine.view import State


def apply(undo: ExitStack) -> None:
    for engine in registry.find(State.RUNNING):
        coordinator.count_each_call(engine.model)
    CONSTRUCTION.observe(undo, _around_construction)
    if coordinator.HOLDS_RECOMPUTED:
        wrap(undo, DeepSpeedZeRoOffload, "post_sub_module_backward_function", _after_backward)


@contextmanager
def _around_construction(call: MethodCall) -> Iterator[None]:
    yield
    coordinator.count_each_call(call.model)


def _after_backward(original: Callable[..., None], offload: DeepSpeedZeRoOffload, module: nn.Module) -> None:
    coordinator.end_holds_on(module, offload)
    original(offload, module)
