"""The object that `watch()` returns: its lifetime, and when it speaks."""

import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from ..distributed import DEFAULT_TIMEOUT, hosts
from ..distributed.protocol import Message
from ..engine.events import DESTRUCTION, TRAINING, MethodCall
from ..engine.operation import operation
from ..engine.view import Engine
from ..errors import warn_or_log
from ..memory.capacity import is_out_of_memory
from ..reports import Phase, WatchReport
from ..reports.watch import merged
from .diagnosis import Diagnosis

_log = logging.getLogger("deepspeed_clean")
_EXPLAINED = "_deepspeed_clean_explained"


class Watch:
    """Follows one engine's memory until its block ends, `stop()` is called, or the engine goes."""

    def __init__(self, engine: Engine, remedy: bool, on_stop: Callable[["Watch"], None] | None = None) -> None:
        self._diagnosis = Diagnosis(engine, remedy)
        self._trains, self._updates = engine.trains, engine.updates
        self._on_stop = on_stop
        self._has_warned = self._is_stopped = False
        self._undo = ExitStack()
        TRAINING.observe(self._undo, self._around_training, engine)
        DESTRUCTION.observe(self._undo, self._around_destruction, engine)
        self._undo.callback(weakref.finalize(engine.raw, self._stop, False).detach)

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            self._failed(error)
        self._stop(error is None)

    def stop(self) -> None:
        """Stop watching, and restore what the remedies changed. The report stays available."""
        self._stop(True)

    def report(self, *, merge_ranks: bool = False, timeout: float | timedelta = DEFAULT_TIMEOUT) -> WatchReport:
        """Needs every rank only with `merge_ranks`. What has been found so far."""
        with operation("report()", timeout, is_local=not merge_ranks) as call:
            own = self._diagnosis.report()
            if not (merge_ranks and dist.is_initialized()):
                return own
            total = call.include(hosts.all_ranks()).agree("merge", own.model_dump(exclude={"timeline"}), _merge)
        return WatchReport(**total).model_copy(update={"steps": own.steps, "timeline": own.timeline})

    @contextmanager
    def _around_training(self, call: MethodCall) -> Iterator[None]:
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
    def _around_destruction(self, call: MethodCall) -> Iterator[None]:
        yield  # If it refuses, the engine runs on, and so does its watch.
        self.stop()

    def _end_phase(self, engine: Engine, phase: Phase, result: object) -> None:
        diagnosis, is_forward = self._diagnosis, phase == "forward"
        if is_forward:
            diagnosis.batches.see_outputs(result)
        # The loss that the program computes from the outputs belongs to the forward pass.
        if not (is_forward and self._trains and torch.is_grad_enabled()):
            diagnosis.enter("between steps")
        if (phase == "step" and engine.updates != self._updates) or (is_forward and not self._trains):
            self._updates = engine.updates
            diagnosis.end_step(engine)

    def _failed(self, error: BaseException) -> None:
        if not self._is_stopped and is_out_of_memory(error) and not vars(error).get(_EXPLAINED):
            vars(error)[_EXPLAINED] = self._has_warned = True
            # Logged, not warned: a warning can be set to raise, and would hide the error.
            self._harmlessly(lambda: _log.error("%s", self._diagnosis.explain_oom()))

    def _warn(self) -> None:
        # The page cache costs nothing, and must not use up the one warning.
        if any(cause.verdict != "page-cache" for cause in self._diagnosis.causes.values()):
            self._has_warned = True
            if findings := [each for each in self._diagnosis.findings() if each.verdict != "page-cache"]:
                warn_or_log(f"Memory is growing, as of step {self._diagnosis.steps}.\n{findings[0]}")

    def _stop(self, conclude: bool) -> None:
        if self._is_stopped:
            return
        self._is_stopped = True
        self._undo.close()
        self._harmlessly(lambda: self._diagnosis.end(conclude=conclude))
        if self._on_stop is not None:
            self._harmlessly(self._on_stop, self)

    def _harmlessly(self, action: Callable[..., None], *args: object) -> None:
        """Run the action.

        A fault in the watch must not end the training, or leave the other ranks waiting for this one.
        """
        try:
            action(*args)
        except Exception as error:  # noqa: BLE001 - logged, and noted in the report
            _log.exception("watch() failed and has stopped. Training goes on.")
            self._diagnosis.notes[f"The watch failed at step {self._diagnosis.steps}: {error!r}"] = None
            self._stop(False)


def _merge(messages: dict[int, Message]) -> Message:
    return merged([WatchReport(**message) for message in messages.values()]).model_dump()
