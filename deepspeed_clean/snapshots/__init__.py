"""`snapshot()`, and the point to which it lets an engine return."""

import weakref
from datetime import timedelta
from typing import Literal, NoReturn, cast

from deepspeed.runtime.engine import DeepSpeedEngine

from ..distributed import DEFAULT_TIMEOUT, hosts
from ..distributed.streams import Synchronization
from ..engine.model import Model
from ..engine.operation import Operation, check_flags, operation
from ..engine.view import Engine
from ..errors import DeepSpeedCleanError, DestroyedError, OptionError, RankError
from ..integrations import accelerate, peft_adapters
from ..reports import format_bytes
from ..resolve import resolve_engine
from .portable import PortableState
from .state import SavedState
from .transplant import PARTLY_RESTORED, Transplant

_DIFFERENT = "The ranks are restoring different snapshots. Nothing was changed."


class Snapshot:
    """An engine's state at one moment.

    Its `nbytes` on this rank are freed when it is dropped, and unless it is portable also when the engine ends.
    """

    def __init__(
        self, engine: Engine, state: SavedState | PortableState, call: str | None, merged: list[list[str]] | None
    ) -> None:
        self._engine, self._key, self._call, self._merged = weakref.ref(engine.raw), object(), call, merged
        self._step, self.nbytes = engine.updates, state.nbytes
        self._portable = state if isinstance(state, PortableState) else None
        if self._portable is None:
            weakref.finalize(self, _forget, self._engine, self._key).atexit = False
            engine.bookkeeping.snapshots[self._key] = state

    def __repr__(self) -> str:
        held = format_bytes(self.nbytes) if self._portable or self._running() else "of an engine that has ended"
        return f"<Snapshot after step {self._step}, {held}>"

    def __reduce__(self) -> NoReturn:
        raise OptionError("A snapshot cannot be copied or pickled. For a file, use engine.save_checkpoint().")

    def _running(self) -> Engine | None:
        raw = self._engine()
        return Engine(raw) if raw is not None and Engine(raw).is_running else None

    def restore(
        self, *, into: object = None, all_generators: bool = False, timeout: float | timedelta = DEFAULT_TIMEOUT
    ) -> list[str]:
        """Needs every rank. Puts the engine back as it was, in place. The snapshot stays as it is.

        Returns the names of the parameters that have become trainable, and so start with fresh optimizer state.

        Args:
            into: Another engine, or what stands for it. That needs a portable snapshot.
            all_generators: Rewind Python's and NumPy's global generators too, and not only PyTorch's.
            timeout: How many seconds to wait for the other ranks at any one point.
        """
        with operation("restore()", timeout) as call:
            check_flags(all_generators=all_generators)
            engine = self._running() if into is None else resolve_engine("restore(into=...)", into)
            if engine is None:
                raise DestroyedError(
                    "This snapshot's engine has been destroyed, collected or replaced by a newer one."
                    + (" Pass a new one as into=." if self._portable else "")
                )
            if self._portable is not None:
                fresh = self._transplant(call, self._portable, engine, all_generators)
            elif engine == self._running():
                fresh = self._roll_back(call, engine, all_generators)
            else:
                raise OptionError("Only a snapshot that was taken with portable=True can go into another engine.")
            Synchronization().ends_within(call.timeout)  # DeepSpeed reads on other streams.
        return fresh

    def _roll_back(self, call: Operation, engine: Engine, all_generators: bool) -> list[str]:
        call.open("restore()", Model.of(engine.raw), hosts.all_ranks())
        call.check_groups(engine)
        if self._merged not in (None, peft_adapters.merged(engine.model)):
            raise OptionError("Merging or unmerging adapters has changed frozen weights, which were not saved.")
        state = cast(SavedState, engine.bookkeeping.snapshots[self._key])
        write = state.writer(call.timeout, all_generators=all_generators)
        if not call.commit(self._call, write, "The engine is partly restored; call restore() again."):
            raise RankError(_DIFFERENT)
        return []

    def _transplant(self, call: Operation, state: PortableState, engine: Engine, all_generators: bool) -> list[str]:
        call.open("restore(into=...)", Model.of(engine.raw), hosts.all_ranks(), layout=lambda: engine.stage)
        call.check_groups(engine)
        if call.agreement.agree("compare snapshots", self._call, lambda calls: len(set(calls.values())) > 1):
            raise RankError(_DIFFERENT)
        transplant = Transplant(state, engine, call.timeout)
        transplant.compare_quantized(call.agreement)
        call.commit(None, transplant.block_training, PARTLY_RESTORED)
        try:
            transplant.write(call.agreement)
        except (RuntimeError, MemoryError) as error:
            raise (RankError if isinstance(error, RankError) else DeepSpeedCleanError)(
                f"{PARTLY_RESTORED} {error}"
            ) from error
        state.generators.restore_pytorch()
        if all_generators:
            state.generators.restore_python_and_numpy()
        return transplant.fresh


def _forget(reference: weakref.ref[DeepSpeedEngine], key: object) -> None:
    if (raw := reference()) is not None:
        Engine(raw).bookkeeping.snapshots.pop(key, None)


def snapshot(
    thing: object,
    device: Literal["cpu", "device"] = "cpu",
    trainable_only: bool = False,
    *,
    portable: bool = False,
    timeout: float | timedelta = DEFAULT_TIMEOUT,
) -> Snapshot:
    """Needs every rank. Copies all that decides how an engine trains on, so that `restore()` can go back to it.

    Args:
        thing: An engine, a model, a transformers or TRL Trainer, an Accelerator, a Lightning Trainer or Fabric.
        device: "cpu" keeps the copy in host memory. "device" keeps each tensor's copy where that tensor is.
        trainable_only: Leave out frozen weights.
        portable: Let it outlive the engine, and go into a new one of any stage, through `restore(into=...)`.
        timeout: How many seconds to wait for the other ranks at any one point.
    """
    with operation("snapshot()", timeout) as call:
        check_flags(trainable_only=trainable_only, portable=portable)
        if not isinstance(device, str) or device not in ("cpu", "device"):
            raise OptionError(f"device must be 'cpu' or 'device', not {device!r}.")
        engine = resolve_engine("snapshot()", thing)
        # The layout is alike on all ranks, also on those that have different parts of a model.
        call.open(
            "snapshot(portable=True)" if portable else "snapshot()",
            Model.of(engine.raw),
            hosts.all_ranks(),
            options=f"{trainable_only=}",
            layout=lambda: (engine.stage, engine.updates),
        )
        state: SavedState | PortableState
        if portable:
            state = PortableState(engine, to_host=device == "cpu", trainable_only=trainable_only)
        else:
            call.check_groups(engine)  # It could never be restored.
            counters = accelerate.counters_for(engine)
            state = SavedState(engine, counters, to_host=device == "cpu", trainable_only=trainable_only)
    return Snapshot(engine, state, call.agreement.call, peft_adapters.merged(engine.model) if trainable_only else None)
