"""`scope()`: a block that releases the engines made inside it."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from threading import get_ident

from torch import nn

from . import fixes
from .distributed import DEFAULT_TIMEOUT
from .engine.events import CONSTRUCTION, MethodCall
from .engine.view import Engine, State, unreleased
from .integrations import owners
from .reports import TeardownReport
from .teardown.options import Options, Weights, validate
from .teardown.runner import release_after_error, tear_down

_waiting: dict[int, list[Engine]] = {}  # For each open block, the engines that it will release.


@contextmanager
def scope(
    *, weights: Weights = "auto", timeout: float | timedelta = DEFAULT_TIMEOUT
) -> Iterator[list[TeardownReport]]:
    """Needs every rank at its end, as `release` does. Releases each engine that this thread makes inside the block.

    The fixes of `patch()` are on inside the block. It yields a list, which gets the reports at the end.
    If an exception ends the block, no collective runs: on several ranks, ZeRO-3 weights stay sharded.
    """
    options, thread = validate(weights, False, timeout), get_ident()
    made: list[Engine] = []
    ever_made: weakref.WeakSet[nn.Module] = weakref.WeakSet()
    reports: list[TeardownReport] = []

    @contextmanager
    def collect(call: MethodCall) -> Iterator[None]:
        _forget_released()
        yield
        if get_ident() == thread:
            made.append(call.engine)
            ever_made.add(call.engine.raw)

    with ExitStack() as undo:
        undo.enter_context(fixes.patched())
        _waiting[id(made)] = made
        undo.callback(_forget_released)
        undo.callback(_waiting.pop, id(made))
        undo.callback(made.clear)  # A traceback through this frame must not hold the engines.
        CONSTRUCTION.observe(undo, collect)
        try:
            yield reports
            _release_all(made, options, reports)
        except BaseException:
            for engine in _still_unreleased(made):
                release_after_error(engine, options.weights)
            raise
        finally:
            owners.release_those_of(lambda engine: engine.raw in ever_made)


def _forget_released() -> None:
    """Stop holding the engines that have been released.

    A destroyed engine may be all that keeps its model alive, so a block does not hold it to the end.
    """
    for made in _waiting.values():
        made[:] = unreleased(made)


def _release_all(made: list[Engine], options: Options, reports: list[TeardownReport]) -> None:
    # Oldest first: an engine leaves the weights to a successor on the same model.
    for engine in _still_unreleased(made):
        reports.append(tear_down(engine.raw, options))


def _still_unreleased(made: list[Engine]) -> Iterator[Engine]:
    """Yield each engine that the teardowns of those before it have left."""
    return (engine for engine in list(made) if engine.state is not State.RELEASED)
