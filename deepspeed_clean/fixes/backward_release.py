"""Has ZeRO-3 release a layer's weights when the backward pass is through with it, and not when that pass ends."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from torch import nn

from .._compat import backward
from ..engines import CONSTRUCTION, Call, State, registry, wrap


def apply(undo: ExitStack) -> None:
    for engine in registry.find(State.RUNNING):
        backward.count_each_call(engine.module)
    CONSTRUCTION.observe(undo, _around_construction)
    if backward.HOLDS_RECOMPUTED:
        wrap(undo, DeepSpeedZeRoOffload, "post_sub_module_backward_function", _after_backward)


@contextmanager
def _around_construction(call: Call) -> Iterator[None]:
    yield
    backward.count_each_call(call.model)


def _after_backward(original: Callable[..., None], offload: Any, module: nn.Module) -> None:
    backward.end_holds_on(module, offload)
    original(offload, module)
