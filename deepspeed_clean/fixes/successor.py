"""A second engine on a model whose first engine was never destroyed. The hooks of both would run, and fight."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

from .._compat import census, engines, module_stack, modules
from ..errors import DeepSpeedCleanWarning, DestroyedError
from .construction import Build, observe


def apply(undo: ExitStack) -> None:
    observe(undo, _around_construction)


@contextmanager
def _around_construction(build: Build) -> Iterator[None]:
    predecessors = [engine for engine in census.running() if engines.model_of(engine) is build.model]
    yield
    if build.config is None:  # An inference engine adds no hooks.
        return
    for older in predecessors:
        if older is not build.engine and _collide(older, build.engine):
            _retire(older, build)
    if (offload := engines.offload_of(build.engine)) is not None:
        running = [engines.offload_of(engine) for engine in census.running()]
        modules.hand_over(build.model, offload, lambda found: all(found is not each for each in running))


def _collide(older: Any, newer: Any) -> bool:
    """Below ZeRO-3, engines get along unless both update a parameter that one of them keeps in a flat buffer."""
    if 3 in (engines.stage_of(older), engines.stage_of(newer)):
        return True
    overlap = not set(engines.parameters_stepped(older)).isdisjoint(engines.parameters_stepped(newer))
    return overlap and (engines.stage_of(older) > 0 or engines.stage_of(newer) > 0)


def _retire(older: Any, build: Build) -> None:
    parts = engines.parts_of(older).values()
    for part in parts:
        for handle in engines.hook_handles(part):
            handle.remove()
    modules.remove_unhandled_hooks(build.model, set(map(id, parts)))
    module_stack.remove_root(engines.offload_of(older))
    for param in engines.parameters_stepped(older):
        param.grad = None
    engines.retire(older, _refuse)
    if engines.trains(older) and engines.trains(build.engine):  # Frameworks make extra engines just to evaluate.
        warnings.warn(
            "This model already had a DeepSpeed engine, which the new one replaces. The old engine keeps its "
            "optimizer state until it is dropped; pass it, or its Trainer, to deepspeed_clean.release first.",
            DeepSpeedCleanWarning,
            stacklevel=2,
        )


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise DestroyedError("This engine was replaced by a later deepspeed.initialize on the same model. Use that one.")
