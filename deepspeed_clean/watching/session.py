"""The object that `watch()` returns: its lifetime, and when it speaks."""

import logging
import warnings
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._compat import engines, stepping
from ..errors import DeepSpeedCleanWarning
from ..ranks.deadlines import DEFAULT_TIMEOUT, seconds_in
from ..ranks.meeting import Meeting
from ..reports import Phase, WatchReport
from ..reports.watch import merged
from . import hooks
from .diagnosis import Diagnosis

_log = logging.getLogger("deepspeed_clean")
_EXPLAINED = "_deepspeed_clean_explained"


class Watch:
    """Follows one engine's memory until its block ends, `stop()` is called, or the engine goes."""

    def __init__(self, engine: Any, remedy: bool, on_stop: Callable[["Watch"], None] | None = None) -> None:
        self._diagnosis = Diagnosis(engine, remedy)
        self._trains, self._updates = engines.trains(engine), stepping.updates(engine)
        self._on_stop = on_stop
        self._has_warned = self._is_stopped = False
        self._undo = ExitStack()
        hooks.listen(self._undo, engine, self)
        self._undo.callback(weakref.finalize(engine, self._stop, False).detach)

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if error is not None and not self._is_stopped:
            self._failed(error)
        self._stop(error is None)

    def stop(self) -> None:
        """Stop watching, and restore what the remedies changed. The report stays available."""
        self._stop(True)

    def report(self, *, merge_ranks: bool = False, timeout: float | timedelta = DEFAULT_TIMEOUT) -> WatchReport:
        """Needs every rank only with `merge_ranks`. What has been found so far."""
        seconds, own = seconds_in(timeout), self._diagnosis.report()
        if not (merge_ranks and dist.is_initialized()):
            return own
        meeting = Meeting(range(dist.get_world_size()), seconds, "report(merge_ranks=True)")
        total = meeting.agree("watch report", own.model_dump(exclude={"timeline"}), _merge)
        return WatchReport(**total).model_copy(update={"steps": own.steps, "timeline": own.timeline})

    def _before(self, engine: Any, method: stepping.Method, inputs: Any) -> None:
        if method.phase == "forward":
            self._harmlessly(self._diagnosis.before_forward, engine, inputs)
        else:
            self._harmlessly(self._diagnosis.enter, method.phase)

    def _after(self, engine: Any, method: stepping.Method, result: Any) -> None:
        if method.ends_phase:
            self._harmlessly(self._end_phase, engine, method.phase, result)
            if self._diagnosis.causes and not self._has_warned:
                self._harmlessly(self._warn)

    def _end_phase(self, engine: Any, phase: Phase, result: Any) -> None:
        diagnosis, is_forward = self._diagnosis, phase == "forward"
        if is_forward:
            diagnosis.after_forward(result)
        # The loss that the program computes from the outputs belongs to the forward pass.
        if not (is_forward and self._trains and torch.is_grad_enabled()):
            diagnosis.enter("between steps")
        if (phase == "step" and stepping.updates(engine) != self._updates) or (is_forward and not self._trains):
            self._updates = stepping.updates(engine)
            diagnosis.end_step(engine)

    def _failed(self, error: BaseException) -> None:
        if _is_out_of_memory(error) and not vars(error).get(_EXPLAINED):
            vars(error)[_EXPLAINED] = self._has_warned = True
            # Logged, not warned: a warning can be set to raise, and would hide the error.
            self._harmlessly(lambda: _log.error("%s", self._diagnosis.explain_shortage()))

    def _warn(self) -> None:
        # The page cache costs nothing, and must not use up the one warning.
        if any(cause.verdict != "page-cache" for cause in self._diagnosis.causes.values()):
            self._has_warned = True
            if findings := [each for each in self._diagnosis.findings() if each.verdict != "page-cache"]:
                message = f"Memory is growing, as of step {self._diagnosis.steps}.\n{findings[0]}"
                try:
                    warnings.warn(message, DeepSpeedCleanWarning, stacklevel=6)
                except DeepSpeedCleanWarning:  # Warnings are set to raise, which would strand the other ranks.
                    _log.warning("%s", message)

    def _stop(self, conclude: bool) -> None:
        if self._is_stopped:
            return
        self._is_stopped = True
        self._undo.close()
        self._harmlessly(lambda: self._diagnosis.end(conclude=conclude))
        if self._on_stop is not None:
            self._harmlessly(self._on_stop, self)

    def _harmlessly(self, action: Callable[..., None], *args: Any) -> None:
        """A fault in the watch must not end the training, or leave the other ranks waiting for this one."""
        try:
            action(*args)
        except Exception as error:  # noqa: BLE001 - logged, and noted in the report
            _log.exception("watch() failed and has stopped. Training goes on.")
            self._diagnosis.notes[f"The watch failed at step {self._diagnosis.steps}: {error!r}"] = None
            self._stop(False)


def _merge(messages: dict[int, Any]) -> dict[str, Any]:
    return merged([WatchReport(**message) for message in messages.values()]).model_dump()


def _is_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(w in str(error) for w in words))
