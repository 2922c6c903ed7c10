"""A second engine on a model whose first engine was never destroyed. The hooks of both would run, and fight."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

from .._compat import anatomy, module_stack, modules, pytorch
from ..engines import CONSTRUCTION, Call, State, registry
from ..errors import DeepSpeedCleanWarning, DestroyedError


def apply(undo: ExitStack) -> None:
    CONSTRUCTION.observe(undo, _around_construction)


@contextmanager
def _around_construction(call: Call) -> Iterator[None]:
    predecessors = registry.find(State.RUNNING, on=call.model)
    yield
    if call.config is None:  # An inference engine adds no hooks.
        return
    for older in predecessors:
        if older is not call.engine and _collide(older, call.engine):
            _retire(older, call)
    if (offload := anatomy.offload_of(call.engine)) is not None:
        running = [anatomy.offload_of(engine) for engine in registry.find(State.RUNNING)]
        modules.hand_over(call.model, offload, lambda found: all(found is not each for each in running))


def _collide(older: Any, newer: Any) -> bool:
    """Below ZeRO-3, engines get along unless both update a parameter that one of them keeps in a flat buffer."""
    if 3 in (anatomy.stage_of(older), anatomy.stage_of(newer)):
        return True
    overlap = not set(anatomy.parameters_stepped(older)).isdisjoint(anatomy.parameters_stepped(newer))
    return overlap and (anatomy.stage_of(older) > 0 or anatomy.stage_of(newer) > 0)


def _retire(older: Any, call: Call) -> None:
    parts = anatomy.parts_of(older).values()
    for part in parts:
        for handle in anatomy.hook_handles(part):
            handle.remove()
    part_ids = set(map(id, parts))
    pytorch.remove_module_hooks(call.model, lambda hook: modules.refers_to(hook, part_ids))
    module_stack.remove_root(anatomy.offload_of(older))
    for param in anatomy.parameters_stepped(older):
        param.grad = None
    anatomy.mark_destroyed(older)
    # Its optimizer state can still be read. Without an optimizer it goes on running its model, on the new hooks.
    vars(older).update(forward=_refuse if anatomy.trains(older) else call.model, backward=_refuse, step=_refuse)
    if anatomy.trains(older) and anatomy.trains(call.engine):  # Frameworks make extra engines just to evaluate.
        warnings.warn(
            "This model already had a DeepSpeed engine, which the new one replaces. The old engine keeps its "
            "optimizer state until it is dropped; pass it, or its Trainer, to deepspeed_clean.release first.",
            DeepSpeedCleanWarning,
            stacklevel=2,
        )


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise DestroyedError("This engine was replaced by a later deepspeed.initialize on the same model. Use that one.")
