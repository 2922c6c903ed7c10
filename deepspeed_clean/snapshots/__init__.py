"""`snapshot()`, and the point to which it lets an engine return."""

import weakref
from datetime import timedelta
from typing import Literal, NoReturn, cast

from deepspeed.runtime.engine import DeepSpeedEngine

from ..distributed import DEFAULT_TIMEOUT, hosts
from ..distributed.streams import Synchronization
from ..engine.model import Model
from ..engine.operation import check_flags, operation
from ..engine.view import Engine
from ..errors import DestroyedError, OptionError, RankError
from ..integrations import accelerate, peft_adapters
from ..reports import format_bytes
from ..resolve import resolve_engine
from .state import SavedState


class Snapshot:
    """An engine's state at one moment. Its `nbytes` on this rank are freed when it is dropped, or the engine ends."""

    def __init__(self, engine: Engine, state: SavedState, call: str | None, merged: list[list[str]] | None) -> None:
        self._engine, self._key, self._call, self._merged = weakref.ref(engine.raw), object(), call, merged
        self._step, self.nbytes = engine.updates, state.nbytes
        weakref.finalize(self, _forget, self._engine, self._key).atexit = False
        engine.bookkeeping.snapshots[self._key] = state

    def __repr__(self) -> str:
        held = "of an engine that has ended" if self._running() is None else format_bytes(self.nbytes)
        return f"<Snapshot after step {self._step}, {held}>"

    def __reduce__(self) -> NoReturn:
        raise OptionError("A snapshot cannot be copied or pickled. For a file, use engine.save_checkpoint().")

    def _running(self) -> Engine | None:
        raw = self._engine()
        return Engine(raw) if raw is not None and Engine(raw).is_running else None

    def restore(self, *, all_generators: bool = False, timeout: float | timedelta = DEFAULT_TIMEOUT) -> None:
        """Needs every rank. Puts the engine back as it was, in place. The snapshot stays as it is.

        Args:
            all_generators: Rewind Python's and NumPy's global generators too, and not only PyTorch's.
            timeout: How many seconds to wait for the other ranks at any one point.
        """
        with operation("restore()", timeout) as call:
            check_flags(all_generators=all_generators)
            if (engine := self._running()) is None:
                raise DestroyedError(
                    "This snapshot's engine has been destroyed, collected or replaced by a newer one."
                )
            call.open("restore()", Model.of(engine.raw), hosts.all_ranks())
            call.check_groups(engine)
            if self._merged not in (None, peft_adapters.merged(engine.model)):
                raise OptionError("Merging or unmerging adapters has changed frozen weights, which were not saved.")
            state = cast(SavedState, engine.bookkeeping.snapshots[self._key])
            write = state.writer(call.timeout, all_generators=all_generators)
            if not call.commit(self._call, write, "The engine is partly restored; call restore() again."):
                raise RankError("The ranks are restoring different snapshots. Nothing was changed.")
            Synchronization().ends_within(call.timeout)  # DeepSpeed reads on other streams.


def _forget(reference: weakref.ref[DeepSpeedEngine], key: object) -> None:
    if (raw := reference()) is not None:
        Engine(raw).bookkeeping.snapshots.pop(key, None)


def snapshot(
    thing: object,
    device: Literal["cpu", "device"] = "cpu",
    trainable_only: bool = False,
    *,
    timeout: float | timedelta = DEFAULT_TIMEOUT,
) -> Snapshot:
    """Needs every rank. Copies all that decides how an engine trains on, so that `restore()` can go back to it.

    Args:
        thing: An engine, a model, a transformers or TRL Trainer, an Accelerator, a Lightning Trainer or Fabric.
        device: "cpu" keeps the copy in host memory. "device" keeps each tensor's copy where that tensor is.
        trainable_only: Leave out frozen weights.
        timeout: How many seconds to wait for the other ranks at any one point.
    """
    with operation("snapshot()", timeout) as call:
        check_flags(trainable_only=trainable_only)
        if not isinstance(device, str) or device not in ("cpu", "device"):
            raise OptionError(f"device must be 'cpu' or 'device', not {device!r}.")
        engine = resolve_engine("snapshot()", thing)
        # The layout is alike on all ranks, also on those that have different parts of a model.
        call.open(
            "snapshot()",
            Model.of(engine.raw),
            hosts.all_ranks(),
            options=f"{trainable_only=}",
            layout=lambda: (engine.stage, engine.updates),
        )
        counters = accelerate.counters_for(engine)
        state = SavedState(engine, counters, to_host=device == "cpu", trainable_only=trainable_only)
    return Snapshot(engine, state, call.agreement.call, peft_adapters.merged(engine.model) if trainable_only else None)
