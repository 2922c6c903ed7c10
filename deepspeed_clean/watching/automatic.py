"""`deepspeed-clean run --watch`: a watch on every engine that trains, and its report when that ends."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .._compat import anatomy
from ..engines import CONSTRUCTION, Call
from .session import Watch


def watch_every_engine(*, remedy: bool) -> None:
    """It needs `patch()`. A watch ends with its engine, or with the process."""

    @contextmanager
    def start(call: Call) -> Iterator[None]:
        yield
        if anatomy.trains(call.engine):
            Watch(call.engine, remedy, on_stop=_show)

    CONSTRUCTION.observe(ExitStack(), start)


def _show(watch: Watch) -> None:
    report = watch.report()
    if report.steps and (report.ranks == (0,) or report.findings):
        print(f"deepspeed-clean: {report}", file=sys.stderr)
