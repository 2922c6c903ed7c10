"""A second engine on a model whose first engine was never destroyed. The hooks of both would run, and fight."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn

from .._compat import anatomy, module_stack, modules, pytorch
from ..engine import registry
from ..engine.events import CONSTRUCTION, MethodCall
from ..engine.view import Engine, State
from ..errors import DestroyedError, warn


def apply(undo: ExitStack) -> None:
    CONSTRUCTION.observe(undo, _around_construction)


@contextmanager
def _around_construction(call: MethodCall) -> Iterator[None]:
    predecessors = registry.find(State.RUNNING, on=call.model)
    yield
    if call.config is None:  # An inference engine adds no hooks.
        return
    for older in predecessors:
        if older != call.engine and _collide(older, call.engine):
            _retire(older, call)
    if (offload := call.engine.offload) is not None:
        running = [engine.offload for engine in registry.find(State.RUNNING)]
        modules.hand_over(call.model, offload, lambda found: all(found is not each for each in running))


def _collide(older: Engine, newer: Engine) -> bool:
    """Return whether two engines cannot share a model.

    Below ZeRO-3, engines get along unless both update a parameter that one of them keeps in a flat buffer.
    """
    if 3 in (older.stage, newer.stage):
        return True
    overlap = not set(older.stepped_params).isdisjoint(newer.stepped_params)
    return overlap and (older.stage > 0 or newer.stage > 0)


def _retire(older: Engine, call: MethodCall) -> None:
    parts = older.parts.values()
    for part in parts:
        for handle in anatomy.hook_handles(part):
            handle.remove()
    part_ids = set(map(id, parts))
    pytorch.remove_module_hooks(call.model, lambda hook: modules.refers_to(hook, part_ids))
    module_stack.remove_root(older.offload)
    for param in older.stepped_params:
        param.grad = None
    anatomy.mark_destroyed(older.raw)
    # Its optimizer state can still be read. Without an optimizer it goes on running its model, on the new hooks.
    vars(older.raw).update(forward=_refuse if older.trains else call.model, backward=_refuse, step=_refuse)
    if older.trains and call.engine.trains:  # Frameworks make extra engines just to evaluate.
        warn(
            "This model already had a DeepSpeed engine, which the new one replaces. The old engine keeps its "
            "optimizer state until it is dropped; pass it, or its Trainer, to deepspeed_clean.release first."
        )


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise DestroyedError("This engine was replaced by a later deepspeed.initialize on the same model. Use that one.")
