"""`scope()`: a block that releases the engines made inside it."""

import weakref
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from threading import get_ident
from typing import Any

from . import fixes
from ._compat import census
from .fixes.construction import Build, observe
from .integrations import FRAMEWORKS, process_state
from .ranks.deadlines import DEFAULT_TIMEOUT
from .reports import TeardownReport
from .teardown import release
from .teardown.after_error import release_after_error
from .teardown.options import Options, Weights, validate
from .teardown.runner import is_unreleased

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
    def collect(build: Build) -> Iterator[None]:
        _forget_released()
        yield
        if get_ident() == thread:
            made.append(build.engine)
            ever_made.add(build.engine)

    with ExitStack() as undo:
        undo.enter_context(fixes.patched())
        _waiting[id(made)] = made
        undo.callback(_forget_released)
        undo.callback(_waiting.pop, id(made))
        undo.callback(made.clear)  # A traceback through this frame must not hold the engines.
        observe(undo, collect)
        try:
            yield reports
            _release_all(made, options, reports)
        except BaseException:
            for engine in filter(is_unreleased, list(made)):
                release_after_error(engine, options.weights)
            raise
        finally:
            _tell_frameworks(ever_made)


def _forget_released() -> None:
    """A destroyed engine may be all that keeps its model alive, so a block does not hold it to the end."""
    for made in _waiting.values():
        made[:] = filter(is_unreleased, made)


def _release_all(made: list[Any], options: Options, reports: list[TeardownReport]) -> None:
    # Oldest first: an engine leaves the weights to a successor on the same model.
    for engine in filter(is_unreleased, list(made)):
        reports.append(release(engine, weights=options.weights, timeout=options.timeout))


def _tell_frameworks(made: Collection[Any]) -> None:
    """Finish the release of each Trainer, Accelerator or Fabric whose engines have all gone with this block."""
    plugins = []
    for framework in FRAMEWORKS:
        for owner in census.instances(*framework.classes()):
            held = []
            with suppress(AttributeError):  # Its constructor raised.
                held = [engine for holding in framework.holdings(owner) for engine in holding.engines]
            if not set(held).isdisjoint(made) and not any(map(is_unreleased, held)):
                framework.forget(owner)
                plugins += framework.plugins(owner)
    process_state.undo_if_unused(plugins)
