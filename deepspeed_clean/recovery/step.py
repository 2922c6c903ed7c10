"""One rank's side of a `recoverable` block, while it runs.

The ranks meet before the update, and at the end of the block. A rank that fails sounds the alarm instead, and then all
complete, with dummies, the collectives that only some have started. No dummy starts before every rank has stopped its
journal, and no update before every rank has met. So no update ever works with a dummy's values.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import torch.distributed as dist
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.partition_parameters import GatheredParameters
from torch import nn

from .._compat import blocks, coordinator, features, methods, passes
from ..distributed import SHORT_WAIT, RankAgreement
from ..distributed.protocol import AbsentError
from ..engine import support
from ..engine.events import TRAINING, MethodCall, wrap
from ..engine.model import Model
from ..engine.view import Engine
from ..shards import zero3
from . import rewinding
from .alarm import Alarm
from .failures import MisuseError, Phase
from .journal import Journal, StoppedError
from .replicas import Replicas

Call = Callable[..., object]


class Step:
    def __init__(self, engine: Engine, models: Sequence[nn.Module]) -> None:
        self.engine, self.start, self.phase = engine, rewinding.Start(engine, models), Phase.PASSES
        self._hooks, self.is_hooked, self.journal = ExitStack(), True, Journal()
        self.alarm: Alarm | None = None  # A single rank has none.
        self.sharded = {number for model in models if (number := coordinator.number_of(model)) is not None}
        self.replicas, self.has_edited = Replicas(engine, models), False
        self.handled = sys.exc_info()[1]  # The block may stand in an `except` clause.
        self.error: BaseException | None = None  # The first that this rank has seen.
        self.was_stopped = False  # Before that error.
        self._interrupt: BaseException | None = None  # It came too late to call a meeting off.

    def connect(self, meetings: RankAgreement) -> None:
        """Listen for the other ranks. It can be repeated."""
        self.meetings = meetings
        if not meetings.is_alone and self.alarm is None:
            self.alarm = Alarm(meetings, self.journal, lambda: self.phase)
        if self.alarm is not None:
            self.alarm.start()

    def begin(self) -> None:
        if self.alarm is not None:
            self.journal.keep(partial(self._wrap, dist.ProcessGroup))
        TRAINING.observe(self._hooks, lambda call: self._around_training(call) if self.is_hooked else nullcontext())
        self._wrap(DeepSpeedEngine, methods.UPDATE, self._update)
        self._wrap(DeepSpeedEngine, "load_checkpoint", self._load_checkpoint)
        self._wrap(*features.FETCHES[0], self._fetch)
        self._wrap(GatheredParameters, "__exit__", self._leave_gathered_block)
        for name in passes.FLUSHES:
            self._wrap(DeepSpeedEngine, name, self._flush)
        self._wrap(zero3, "overwrite", self.start.edits.overwrite)
        self.start.watch_edits()
        self.start.copy_buffers()
        if self.alarm is not None:
            self.replicas.note_start()

    def _wrap(self, owner: object, name: str, wrapper: Call) -> None:
        """An interrupt can keep a wrapper from being removed, so each also asks whether the block is still on."""

        def while_hooked(original: Call, /, *args: object, **kwargs: object) -> object:
            return wrapper(original, *args, **kwargs) if self.is_hooked else original(*args, **kwargs)

        wrap(self._hooks, owner, name, while_hooked)

    def unhook(self) -> None:
        self.is_hooked = False
        self._hooks.close()

    def close(self) -> None:
        if self.alarm is not None:
            self.alarm.close()
        self.unhook()
        if self._interrupt is not None:
            raise self._interrupt

    def meet(self, place: str, then: Phase | None = None) -> None:
        """Needs every rank. Returns on all of them, or on none."""
        self._check_running()
        earlier = self.meetings.latest
        try:
            # With `seconds`, it waits for a rank that is in another call. That may be inside the block.
            self.meetings.agree(place, None, lambda _: True, seconds=self.meetings.timeout)
            self.phase = then or self.phase
        except BaseException as error:
            if self.meetings.latest is earlier or not self.meetings.verdict_despite_interrupt():
                self.stop(error)
                raise
            self.phase, self._interrupt = then or self.phase, error

    def stop(self, error: BaseException) -> None:
        """Stop this rank's step at its first error, and have the other ranks stop theirs."""
        if self.error is None:
            self.error, self.was_stopped, self.journal.is_stopped = error, self.journal.is_stopped, True
        if self.alarm is not None:
            self.journal.close_batch()
            # A rank that has missed a meeting may be stuck in a collective, and would then answer the alarm at once.
            patience = SHORT_WAIT if isinstance(error, AbsentError) else self.meetings.timeout
            self.alarm.sound(f"Rank {self.meetings.rank} failed in a step: {type(error).__name__}: {error}", patience)

    def _check_running(self) -> None:
        if self.journal.is_stopped:
            raise StoppedError

    @contextmanager
    def _around_training(self, call: MethodCall) -> Iterator[None]:
        self._check_running()
        if call.method.phase in ("backward", "step") and call.engine.trains:
            if call.engine != self.engine:
                raise MisuseError("Another engine trains inside this recoverable() block. Give each its own.")
            if self.phase is not Phase.PASSES:
                raise MisuseError("A recoverable() block holds one optimizer step, and a second one has begun.")
        try:
            yield
        except BaseException as error:
            # The user may catch it, but the engine could not go on. Below ZeRO-3 a forward pass leaves no trace.
            if call.method.phase in ("backward", "step") or (
                call.method.phase == "forward" and call.engine.stage == 3
            ):
                self.stop(error)
            raise

    def _load_checkpoint(self, original: Call, raw: DeepSpeedEngine, /, *args: object, **kwargs: object) -> object:
        if refusal := support.refusal("load_checkpoint()", Model.of(raw)):
            raise MisuseError(str(refusal))
        return original(raw, *args, **kwargs)

    def _fetch(self, original: Call, offload: DeepSpeedZeRoOffload, module: nn.Module) -> object:
        """Note each ZeRO-3 model that runs, such as a teacher."""
        self.sharded.add(coordinator.number_of(offload.module) or 0)
        self.start.note_pass_of(offload.module)
        return original(offload, module)

    def _flush(self, original: Call, /, *args: object) -> None:
        if (error := sys.exc_info()[1]) is None or error is self.handled:
            original(*args)
        else:
            self.stop(error)

    def _leave_gathered_block(
        self, original: Call, block: GatheredParameters, /, *raised: BaseException | None
    ) -> object:
        """Write a block's edits only while no rank can be stopped. A dummy would broadcast zeros in their place."""
        if not blocks.is_for_writing(block):
            return original(block, *raised)
        self.has_edited = True
        if raised and raised[1] is not None:
            self.stop(raised[1])
        try:
            self.meet("before the edits of a GatheredParameters block")
        except BaseException:
            blocks.give_up_writing(block)
            original(block, *sys.exc_info())
            raise
        result = original(block, *raised)
        self.meet("after the edits of a GatheredParameters block")
        return result

    def _update(self, original: Call, raw: DeepSpeedEngine, /, *args: object, **kwargs: object) -> object:
        """Meet as late as possible: the update's first part allocates most of its memory, and changes nothing."""
        passes.allocate_state(raw)
        with ExitStack() as hooks:
            found = passes.optimizers_that_begin_the_update(raw)
            for optimizer in found:
                hooks.enter_context(optimizer.register_step_pre_hook(self._begin_update))
            if not found:
                self._begin_update()
            result = original(raw, *args, **kwargs)
        self._begin_update()  # After an overflow no optimizer has run.
        self.phase = Phase.UPDATED
        return result

    def _begin_update(self, *_: object) -> None:
        if self.is_hooked and self.phase is Phase.PASSES:
            self.meet("before the update", then=Phase.UPDATING)
            self.start.forget_gathered()
            self.start.edits.settle()
