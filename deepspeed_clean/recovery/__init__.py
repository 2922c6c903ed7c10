"""`recoverable()`: an optimizer step that happens on every rank, or on none."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from ..distributed import DEFAULT_TIMEOUT, calls, hosts, seconds_in
from ..engine.model import Model
from ..engine.operation import Operation
from ..engine.support import Verb
from ..errors import OptionError
from ..resolve import resolve, resolve_engine
from .failures import MisuseError, Phase
from .recovering import recover
from .step import Step

_NAME: Verb = "recoverable()"


@contextmanager
def recoverable(thing: object, *, timeout: float | timedelta = DEFAULT_TIMEOUT) -> Iterator[None]:
    """Needs every rank. Holds one optimizer step, with all its micro-batches.

    If the block raises on any rank before the update, every rank gets a `StepFailedError`, and the engine is as it
    was before the block.

    Args:
        thing: An engine, a model, a Trainer, an Accelerator or a Fabric. In a list, other models may follow it.
        timeout: How many seconds to wait for the other ranks at any one point.
    """
    if calls.is_open(_NAME):
        raise MisuseError("recoverable() blocks cannot be nested.")
    with calls.collective(_NAME):
        call, step = Operation(_NAME, seconds_in(timeout)), _step_of(thing)
        engine = step.engine
        try:
            call.open(_NAME, Model.of(engine.raw), hosts.all_ranks(), layout=lambda: (engine.stage, engine.updates))
            step.connect(call.agreement)
            step.begin()
            yield
            step.meet("at the end of the block", then=Phase.ENDED)
        except BaseException as error:
            if step.phase is Phase.ENDED:
                raise
            # The others go on after an opening round that this rank has left only through an interrupt.
            if not call.needs_last_round and (isinstance(error, Exception) or not call.agreement.has_met()):
                raise
            step.connect(call.agreement)
            recover(step, error)
        finally:
            step.is_hooked = False  # Here, since Ctrl-C can come at the start of any call.
            step.close()


def _step_of(thing: object) -> Step:
    models = resolve(thing).models
    trained = [engine for model in models for engine in model.running if engine.trains]
    if len(trained) > 1:
        raise OptionError(f"A recoverable() block holds the step of one engine, and {len(trained)} of these train.")
    engine = trained[0] if trained else resolve_engine(_NAME, thing)
    if not engine.trains:
        raise OptionError("recoverable() needs an engine that has an optimizer.")
    return Step(engine, [engine.model, *(model.given for model in models)])
