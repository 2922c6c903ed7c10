"""Lets the collector free an engine that nobody refers to any more, with no call to `destroy()`."""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from deepspeed.runtime import engine as engine_module
from deepspeed.runtime.engine import DeepSpeedEngine
from torch import nn

from .._compat import autograd, coordinator, links, methods, nvme, process
from ..engine import registry
from ..engine.events import CONSTRUCTION, MethodCall, wrap
from ..engine.view import Engine, State
from ..teardown import stored_outputs

_REGISTER = "register_output_backward_hooks"
_abandoned: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()  # Since the last engine started.


def apply(undo: ExitStack) -> None:
    for engine in registry.find(State.RUNNING):
        _loosen(engine)
        for part in engine.parts.values():
            if isinstance(part, coordinator.Coordinator):
                coordinator.give_own_cache(part)
    coordinator.clear_shared_cache()
    wrap(undo, coordinator.Coordinator, "__init__", _construct_coordinator)
    CONSTRUCTION.observe(undo, _around_construction)
    wrap(undo, DeepSpeedEngine, methods.UPDATE, _update)
    wrap(undo, DeepSpeedEngine, "forward", _forward)
    if hasattr(engine_module, _REGISTER):
        wrap(undo, engine_module, _REGISTER, _register_weakly)


@contextmanager
def _around_construction(call: MethodCall) -> Iterator[None]:
    # The collector counts objects, not bytes, so left alone it might not run until several engines had piled up.
    if gc.isenabled() and (_detach_old_outputs() or _abandoned):
        gc.collect()
        if _abandoned:  # That collection may have been the one that found their engines dropped.
            _abandoned.clear()
            gc.collect()
    yield
    _loosen(call.engine)


def _detach_old_outputs() -> bool:
    """Return whether any engine is running. One that its model refers to, as with Lightning, is never finalized."""
    for engine in (running := registry.find(State.RUNNING)):
        stored_outputs.detach(engine.model, engine.bookkeeping.first_nodes.get("update", 0))
    return bool(running)


def _update(original: Callable[..., object], raw: DeepSpeedEngine, /, *args: object, **kwargs: object) -> object:
    Engine(raw).bookkeeping.first_nodes["update"] = autograd.next_node_number()
    return original(raw, *args, **kwargs)


def _forward(original: Callable[..., object], raw: DeepSpeedEngine, /, *args: object, **kwargs: object) -> object:
    try:
        return original(raw, *args, **kwargs)
    finally:
        if not torch.compiler.is_compiling():
            Engine(raw).bookkeeping.first_nodes["forward"] = autograd.next_node_number()


def _after_engine(reference: Callable[[], nn.Module | None], first_nodes: dict[str, int]) -> None:
    """Detach what a model has kept from the passes of an engine that has been dropped."""
    if (model := reference()) is not None and stored_outputs.detach(model, max(first_nodes.values())):
        _abandoned.add(model)


def _loosen(engine: Engine) -> None:
    links.weaken_gradient_hooks(engine.raw)
    links.detach_from_parameters(engine.raw)
    nvme.free_buffers_when_unused(engine.params)
    process.weaken_debug_names()
    if engine.stage and not (first_nodes := engine.bookkeeping.first_nodes):
        first_nodes["forward"] = autograd.next_node_number()
        weakref.finalize(engine.raw, _after_engine, weakref.ref(engine.model), first_nodes).atexit = False


def _construct_coordinator(
    original: Callable[..., None], instance: coordinator.Coordinator, /, *args: object, **kwargs: object
) -> None:
    original(instance, *args, **kwargs)
    coordinator.give_own_cache(instance)


def _register_weakly(original: Callable[..., Any], /, outputs: Any, *args: Any, **kwargs: Any) -> object:
    """Hook outputs with weak callbacks. Otherwise a loss keeps its engine alive, for good if the model stores it."""
    callbacks = {name: links.weak_callback(callback) for name, callback in kwargs.items()}
    return original(outputs, *map(links.weak_callback, args), **callbacks)
