"""The object that `watch()` returns: its lifetime, and when it speaks."""

import logging
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._compat import anatomy, methods
from ..engines import DESTRUCTION, TRAINING, Call
from ..errors import DeepSpeedCleanWarning
from ..ranks import DEFAULT_TIMEOUT, RankAgreement, calls, seconds_in
from ..reports import Phase, WatchReport
from ..reports.watch import merged
from .diagnosis import Diagnosis

_log = logging.getLogger("deepspeed_clean")
_EXPLAINED = "_deepspeed_clean_explained"


class Watch:
    """Follows one engine's memory until its block ends, `stop()` is called, or the engine goes."""

    def __init__(self, engine: Any, remedy: bool, on_stop: Callable[["Watch"], None] | None = None) -> None:
        self._diagnosis = Diagnosis(engine, remedy)
        self._trains, self._updates = anatomy.trains(engine), methods.updates(engine)
        self._on_stop = on_stop
        self._has_warned = self._is_stopped = False
        self._undo = ExitStack()
        TRAINING.observe(self._undo, self._around_training, engine)
        DESTRUCTION.observe(self._undo, self._around_destruction, engine)
        self._undo.callback(weakref.finalize(engine, self._stop, False).detach)

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if error is not None:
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
        with calls.collective("report(merge_ranks=True)") as call:
            agreement = RankAgreement(range(dist.get_world_size()), seconds, call.name)
            total = agreement.agree("watch report", own.model_dump(exclude={"timeline"}), _merge)
        return WatchReport(**total).model_copy(update={"steps": own.steps, "timeline": own.timeline})

    @contextmanager
    def _around_training(self, call: Call) -> Iterator[None]:
        if call.method.phase == "forward":
            self._harmlessly(self._diagnosis.before_forward, call.engine, (call.args, call.kwargs))
        else:
            self._harmlessly(self._diagnosis.enter, call.method.phase)
        try:
            yield
        except BaseException as error:
            self._failed(error)
            raise
        if call.method.ends_phase and not self._is_stopped:
            self._harmlessly(self._end_phase, call.engine, call.method.phase, call.result)
            if self._diagnosis.causes and not self._has_warned:
                self._harmlessly(self._warn)

    @contextmanager
    def _around_destruction(self, call: Call) -> Iterator[None]:
        yield  # If it refuses, the engine runs on, and so does its watch.
        self.stop()

    def _end_phase(self, engine: Any, phase: Phase, result: Any) -> None:
        diagnosis, is_forward = self._diagnosis, phase == "forward"
        if is_forward:
            diagnosis.batches.see_outputs(result)
        # The loss that the program computes from the outputs belongs to the forward pass.
        if not (is_forward and self._trains and torch.is_grad_enabled()):
            diagnosis.enter("between steps")
        if (phase == "step" and methods.updates(engine) != self._updates) or (is_forward and not self._trains):
            self._updates = methods.updates(engine)
            diagnosis.end_step(engine)

    def _failed(self, error: BaseException) -> None:
        if not self._is_stopped and _is_out_of_memory(error) and not vars(error).get(_EXPLAINED):
            vars(error)[_EXPLAINED] = self._has_warned = True
            # Logged, not warned: a warning can be set to raise, and would hide the error.
            self._harmlessly(lambda: _log.error("%s", self._diagnosis.explain_oom()))

    def _warn(self) -> None:
        # The page cache costs nothing, and must not use up the one warning.
        if any(cause.verdict != "page-cache" for cause in self._diagnosis.causes.values()):
            self._has_warned = True
            if findings := [each for each in self._diagnosis.findings() if each.verdict != "page-cache"]:
                message = f"Memory is growing, as of step {self._diagnosis.steps}.\n{findings[0]}"
                try:
                    warnings.warn(message, DeepSpeedCleanWarning, stacklevel=8)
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
