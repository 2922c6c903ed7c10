"""Adds `full=True` to `engine.destroy`, and keeps a plain `destroy()` from damaging a newer engine."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from deepspeed.runtime.engine import DeepSpeedEngine

from .._compat import anatomy, module_stack, sharing
from ..engines import wrap
from ..errors import OptionError
from ..integrations import accelerate
from ..ranks import calls
from ..reports import TeardownReport
from ..teardown import graphs
from ..teardown.runner import tear_down

_OPTIONS = ("weights", "master", "timeout")
_FRAMEWORK_STAYS = (
    "The Trainer or Accelerator that made this engine keeps its process-wide state. deepspeed_clean.release(model) "
    "undoes that."
)


def apply(undo: ExitStack) -> None:
    for kind in anatomy.ENGINE_CLASSES:
        wrap(undo, kind, "destroy", _destroy)
    wrap(undo, DeepSpeedEngine, "backward", _backward)


def _backward(original: Callable[..., Any], engine: Any, /, loss: Any, *args: Any, **kwargs: Any) -> Any:
    graphs.remember_loss(engine, loss)
    return original(engine, loss, *args, **kwargs)


def _destroy(
    original: Callable[[Any], None], engine: Any, /, full: bool = False, **options: Any
) -> TeardownReport | None:
    if full is not False or options:
        with calls.collective("release()", is_preparation=True):
            _check_options(full, options)
        return _destroy_fully(engine, options)
    with sharing.keeping_foreign_mappings(engine):
        original(engine)
    module_stack.remove_root(anatomy.offload_of(engine))
    anatomy.mark_destroyed(engine)
    return None


def _check_options(full: object, options: dict[str, Any]) -> None:
    if unknown := sorted(options.keys() - set(_OPTIONS)):
        raise OptionError(f"destroy() has no option {unknown[0]!r}. Its options are full, {', '.join(_OPTIONS)}.")
    if not isinstance(full, bool):
        raise OptionError(f"full must be True or False, not {full!r}.")
    if not full:
        raise OptionError(f"{', '.join(options)} can be passed only together with full=True.")


def _destroy_fully(engine: Any, options: dict[str, Any]) -> TeardownReport:
    notes = (_FRAMEWORK_STAYS,) * accelerate.was_prepared(engine)
    report = tear_down(engine, **options)
    return report.model_copy(update={"notes": report.notes + notes}) if notes else report
