"""`watch()`: explaining, and if asked curing, memory that grows during training.

evidence/ collects, judging/ finds causes and remedies/ cures them. diagnosis.py connects the three.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ..engine.events import CONSTRUCTION, MethodCall
from ..engine.operation import check_flags
from ..resolve import resolve_engine
from .session import Watch

__all__ = ["Watch", "watch"]


def watch(engine: object, *, remedy: bool = False) -> Watch:
    """Follow memory from now on, with no change to the training loop. It runs no collective.

    Args:
        engine: An engine, or a model or Trainer that has one running.
        remedy: Cure fragmentation, garbage cycles and parameters left gathered, once they have been found.
    """
    check_flags(remedy=remedy)
    return Watch(resolve_engine("watch()", engine), remedy)


def watch_every_engine(*, remedy: bool) -> None:
    """Watch each engine that trains, and print its report when it ends, for `deepspeed-clean run --watch`."""

    @contextmanager
    def start(call: MethodCall) -> Iterator[None]:
        yield
        if call.engine.trains:
            Watch(call.engine, remedy, on_stop=_show)

    CONSTRUCTION.observe(ExitStack(), start)


def _show(watch: Watch) -> None:
    report = watch.report()
    if report.steps and (report.ranks == (0,) or report.findings):
        print(f"deepspeed-clean: {report}", file=sys.stderr)
