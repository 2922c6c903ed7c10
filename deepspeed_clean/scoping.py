"""`scope()`: a block that releases the engines made inside it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from threading import get_ident
from typing import Any

from . import fixes
from .fixes.construction import Build, observe
from .reports import TeardownReport
from .teardown import release, tombstone
from .teardown.after_error import release_after_error
from .teardown.options import DEFAULT_TIMEOUT, Options, Weights, validate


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
    reports: list[TeardownReport] = []

    @contextmanager
    def collect(build: Build) -> Iterator[None]:
        yield
        if get_ident() == thread:
            made.append(build.engine)

    with ExitStack() as undo:
        undo.enter_context(fixes.patched())
        undo.callback(made.clear)  # A traceback through this frame must not hold the engines.
        observe(undo, collect)
        try:
            yield reports
            _release_all(made, options, reports)
        except BaseException:
            for engine in filter(_is_unreleased, made):
                release_after_error(engine, options.weights)
            raise


def _is_unreleased(engine: Any) -> bool:
    epitaph = tombstone.epitaph_of(engine)
    return epitaph is None or epitaph.report is None


def _release_all(made: list[Any], options: Options, reports: list[TeardownReport]) -> None:
    # Oldest first: an engine leaves the weights to a successor on the same model.
    for engine in filter(_is_unreleased, made):
        reports.append(release(engine, weights=options.weights, timeout=options.timeout))
