"""Lets the collector free an engine that nobody refers to any more, with no call to `destroy()`."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from deepspeed.runtime import engine as engine_module

from .._compat import coordinator, links, nvme, process
from ..engine import registry
from ..engine.events import CONSTRUCTION, MethodCall, wrap
from ..engine.view import Engine, State

_REGISTER = "register_output_backward_hooks"


def apply(undo: ExitStack) -> None:
    for engine in registry.find(State.RUNNING):
        _loosen(engine)
        for part in engine.parts.values():
            if isinstance(part, coordinator.Coordinator):
                coordinator.give_own_cache(part)
    coordinator.clear_shared_cache()
    wrap(undo, coordinator.Coordinator, "__init__", _construct_coordinator)
    CONSTRUCTION.observe(undo, _around_construction)
    if hasattr(engine_module, _REGISTER):
        wrap(undo, engine_module, _REGISTER, _register_weakly)


@contextmanager
def _around_construction(call: MethodCall) -> Iterator[None]:
    # The collector counts objects, not bytes, so left alone it might not run until several engines had piled up.
    if gc.isenabled() and registry.find(State.RUNNING):
        gc.collect()
    yield
    _loosen(call.engine)


def _loosen(engine: Engine) -> None:
    links.weaken_gradient_hooks(engine.raw)
    links.detach_from_parameters(engine.raw)
    nvme.free_buffers_when_unused(engine.params)
    process.weaken_debug_names()


def _construct_coordinator(
    original: Callable[..., None], instance: coordinator.Coordinator, /, *args: object, **kwargs: object
) -> None:
    original(instance, *args, **kwargs)
    coordinator.give_own_cache(instance)


def _register_weakly(original: Callable[..., Any], /, outputs: Any, *args: Any, **kwargs: Any) -> object:
    """Hook outputs with weak callbacks. Otherwise a loss keeps its engine alive, for good if the model stores it."""
    callbacks = {name: links.weak_callback(callback) for name, callback in kwargs.items()}
    return original(outputs, *map(links.weak_callback, args), **callbacks)
