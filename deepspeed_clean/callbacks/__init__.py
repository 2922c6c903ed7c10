"""Drop-in use in a framework's own loop: one module for each framework, which imports that framework."""

from datetime import timedelta

import deepspeed  # noqa: F401 - first, because under `deepspeed-clean run` this calls `patch()`
from torch import nn

from ..distributed import DEFAULT_TIMEOUT
from ..engine.operation import check_flags
from ..errors import DeepSpeedCleanError
from ..reports import WatchReport
from ..watching import Watch, watch


class WatchingCallback:
    """A watch for each training run."""

    def __init__(self, *, remedy: bool = False) -> None:
        check_flags(remedy=remedy)
        self.remedy = remedy
        self._watch: Watch | None = None

    def report(self, *, merge_ranks: bool = False, timeout: float | timedelta = DEFAULT_TIMEOUT) -> WatchReport:
        """Needs every rank only with `merge_ranks`. The report of the latest run."""
        if self._watch is None:
            raise DeepSpeedCleanError("There is no report yet: no training has started with this callback.")
        return self._watch.report(merge_ranks=merge_ranks, timeout=timeout)

    def _start(self, engine: nn.Module) -> None:
        self._stop()
        self._watch = watch(engine, remedy=self.remedy)

    def _stop(self) -> None:
        if self._watch is not None:
            self._watch.stop()
