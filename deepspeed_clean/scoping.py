"""`scope()`: a block that releases the engines made inside it."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from threading import get_ident
from typing import Any

from . import fixes
from .engines import CONSTRUCTION, Call, registry
from .integrations import owners
from .ranks import DEFAULT_TIMEOUT
from .reports import TeardownReport
from .teardown.after_error import release_after_error
from .teardown.options import Options, Weights, validate
from .teardown.runner import tear_down

_waiting: dict[int, list[Any]] = {}  # For each open block, the engines that it will release.


@contextmanager
def scope(
    *, weights: Weights = "auto", timeout: float | timedelta = DEFAULT_TIMEOUT
) -> Iterator[list[TeardownReport]]:
    """Needs every rank at its end, as `release` does. Releases each engine that this thread makes inside the block.

    The fixes of `patch()` are on inside the block. It yields a list, which gets the reports at the end.
    If an exception ends the block, no collective runs: on several ranks, ZeRO-3 weights stay sharded.
    """
    options, thread = validate(weights, False, timeout), get_ident()
    made: list[Any] = []
    ever_made: weakref.WeakSet[Any] = weakref.WeakSet()
    reports: list[TeardownReport] = []

    @contextmanager
    def collect(call: Call) -> Iterator[None]:
        _forget_released()
        yield
        if get_ident() == thread:
            made.append(call.engine)
            ever_made.add(call.engine)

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
            for engine in registry.unreleased(list(made)):
                release_after_error(engine, options.weights)
            raise
        finally:
            owners.release_those_of(ever_made.__contains__)


def _forget_released() -> None:
    """A destroyed engine may be all that keeps its model alive, so a block does not hold it to the end."""
    for made in _waiting.values():
        made[:] = registry.unreleased(made)


def _release_all(made: list[Any], options: Options, reports: list[TeardownReport]) -> None:
    # Oldest first: an engine leaves the weights to a successor on the same model.
    for engine in registry.unreleased(list(made)):
        reports.append(tear_down(engine, weights=options.weights, timeout=options.timeout))
