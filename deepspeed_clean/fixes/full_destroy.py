"""Adds `full=True` to `engine.destroy`, and keeps a plain `destroy()` from damaging a newer engine."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from deepspeed.runtime.engine import DeepSpeedEngine

from .._compat import anatomy, links, module_stack
from ..distributed import calls
from ..engine.events import wrap
from ..engine.view import Engine
from ..errors import OptionError
from ..integrations import accelerate
from ..reports import TeardownReport
from ..teardown import runner
from ..teardown.options import Options, validate

_OPTIONS = ("weights", "master", "timeout")
_FRAMEWORK_STAYS = (
    "The Trainer or Accelerator that made this engine keeps its process-wide state. deepspeed_clean.release(model) "
    "undoes that."
)


def apply(undo: ExitStack) -> None:
    for kind in anatomy.ENGINE_CLASSES:
        wrap(undo, kind, "destroy", _destroy)
    wrap(undo, DeepSpeedEngine, "backward", _backward)


def _backward(
    original: Callable[..., object], engine: DeepSpeedEngine, /, loss: object, *args: object, **kwargs: object
) -> object:
    if isinstance(loss, torch.Tensor):
        Engine(engine).bookkeeping.last_loss = weakref.ref(loss)
    return original(engine, loss, *args, **kwargs)


def _destroy(
    original: Callable[[object], None], engine: DeepSpeedEngine, /, full: bool = False, **options: Any
) -> TeardownReport | None:
    if full is not False or options:
        with calls.collective(runner.CALL):
            _check_options(full, options)
            return _destroy_fully(Engine(engine), validate(**options))
    with links.keeping_foreign_mappings(engine):
        original(engine)
    module_stack.remove_root(anatomy.offload_of(engine))
    anatomy.mark_destroyed(engine)
    return None


def _check_options(full: object, options: dict[str, object]) -> None:
    if unknown := sorted(options.keys() - set(_OPTIONS)):
        raise OptionError(f"destroy() has no option {unknown[0]!r}. Its options are full, {', '.join(_OPTIONS)}.")
    if not isinstance(full, bool):
        raise OptionError(f"full must be True or False, not {full!r}.")
    if not full:
        raise OptionError(f"{', '.join(options)} can be passed only together with full=True.")


def _destroy_fully(engine: Engine, options: Options) -> TeardownReport:
    was_prepared = accelerate.was_prepared(engine)
    report = runner.tear_down(engine.raw, options)
    return report.model_copy(update={"notes": (*report.notes, _FRAMEWORK_STAYS)}) if was_prepared else report
