"""`snapshot()`, and the point to which it lets an engine return."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Literal

import torch

from .._compat import anatomy, blocks, methods, partitions, pytorch, training_state
from ..engines import State, registry
from ..errors import DestroyedError, DoesNotFitError, OptionError, RankError
from ..integrations import accelerate, peft_adapters
from ..parking import sleeper
from ..parking.state import SavedState
from ..ranks import DEFAULT_TIMEOUT, RankAgreement, calls, hosts, seconds_in
from ..ranks.streams import Synchronization
from ..reports import format_bytes
from . import subject
from .subject import Subject

# The engine holds each point's state, so that its teardown frees them all, and no point keeps it alive.
_STATES = "_deepspeed_clean_snapshots"


class Snapshot:
    """An engine's state at one moment. Its `nbytes` on this rank are freed when it is dropped, or the engine ends."""

    def __init__(self, engine: Any, state: SavedState, call: str | None, merged: list[Any] | None) -> None:
        self._engine, self._key, self._call, self._merged = weakref.ref(engine), object(), call, merged
        self._step, self.nbytes = methods.updates(engine), state.nbytes
        weakref.finalize(self, _forget, self._engine, self._key).atexit = False
        vars(engine).setdefault(_STATES, {})[self._key] = state

    def __repr__(self) -> str:
        held = "of an engine that has ended" if self._running() is None else format_bytes(self.nbytes)
        return f"<Snapshot after step {self._step}, {held}>"

    def __reduce__(self) -> Any:
        raise OptionError("A snapshot cannot be copied or pickled. For a file, use engine.save_checkpoint().")

    def _running(self) -> Any:
        engine = self._engine()
        return engine if engine is not None and registry.state_of(engine) is State.RUNNING else None

    def restore(self, *, all_generators: bool = False, timeout: float | timedelta = DEFAULT_TIMEOUT) -> None:
        """Needs every rank. Puts the engine back as it was, in place. The snapshot stays as it is.

        Args:
            all_generators: Rewind Python's and NumPy's global generators too, and not only PyTorch's.
            timeout: How many seconds to wait for the other ranks at any one point.
        """
        with calls.collective("restore()"):
            subject.check_flags(all_generators=all_generators)
            self._restore(all_generators, seconds_in(timeout))

    def _restore(self, all_generators: bool, timeout: float) -> None:
        if (engine := self._running()) is None:
            raise DestroyedError("This snapshot's engine has been destroyed, collected or replaced by a newer one.")
        with _among_ranks(engine, "restore()", timeout) as agreement:
            agreement.agree("restore")
            with _refusals():
                _check(engine, "be restored")
                if self._merged not in (None, peft_adapters.merged(engine.module)):
                    raise OptionError(
                        "Merging or unmerging adapters has changed frozen weights, which were not saved."
                    )
                write = vars(engine)[_STATES][self._key].writer(timeout, all_generators=all_generators)
            advice = "The engine is partly restored; call restore() again."
            if not agreement.commit("write the snapshot", self._call, write, advice):
                raise RankError("The ranks are restoring different snapshots. Nothing was changed.")
            Synchronization().ends_within(timeout)  # DeepSpeed reads on other streams.
            agreement.agree("finish restoring")


def _forget(reference: weakref.ref[Any], key: object) -> None:
    if (engine := reference()) is not None:
        vars(engine).get(_STATES, {}).pop(key, None)


def snapshot(
    thing: Any,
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
    with calls.collective("snapshot()"):
        subject.check_flags(trainable_only=trainable_only)
        if not isinstance(device, str) or device not in ("cpu", "device"):
            raise OptionError(f"device must be 'cpu' or 'device', not {device!r}.")
        timeout = seconds_in(timeout)
        return _snapshot(_engine_of(subject.of(thing)), device == "cpu", trainable_only, timeout)


def _snapshot(engine: Any, to_host: bool, trainable_only: bool, timeout: float) -> Snapshot:
    with _among_ranks(engine, "snapshot()", timeout) as agreement:
        subject.meet(agreement, f"snapshot({trainable_only=})", _layout_of(engine), ())
        with _refusals():
            _check(engine, "be copied")
            if training_state.has_unreduced_gradients(engine):
                raise OptionError("This engine cannot be copied: its last backward pass did not finish.")
            state = SavedState(engine, accelerate.counters_for(engine), to_host=to_host, trainable_only=trainable_only)
        agreement.agree("finish the snapshot")
    return Snapshot(engine, state, agreement.call, peft_adapters.merged(engine.module) if trainable_only else None)


def _engine_of(found: Subject) -> Any:
    running = [each for each in found.engines if registry.state_of(each) is State.RUNNING]
    engines = list(filter(anatomy.trains, running)) or running
    if len(engines) != 1:
        raise OptionError(f"This model has {len(engines)} running engines. Pass the engine that you mean.")
    return engines[0]


def _layout_of(engine: Any) -> int:
    """Alike on all ranks, also on those that have different parts of a model."""
    return subject.checksum((anatomy.stage_of(engine), methods.updates(engine)))


@contextmanager
def _among_ranks(engine: Any, call: str, timeout: float) -> Iterator[RankAgreement]:
    agreement = RankAgreement(range(hosts.world_size()), timeout, call, channel="snapshot/")
    with agreement.attempt(f"finish {call}"), torch.inference_mode(False), torch.no_grad():
        Subject(engine.module, [engine]).wait_for_updates(timeout)
        yield agreement


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except (OptionError, DoesNotFitError) as error:
        raise type(error)(f"{error} Nothing was changed.") from None
    except torch.cuda.OutOfMemoryError as error:
        raise DoesNotFitError(f"The device is full. Nothing was changed. {error}") from None


def _check(engine: Any, action: str) -> None:
    obstacle = training_state.obstacle(engine)
    if sleeper.roles_asleep(engine):
        obstacle = "it is asleep; call wake() first"
    elif pytorch.is_backward_running():
        obstacle = "a backward pass is running"
    elif blocks.open_on(list(filter(partitions.is_partitioned, anatomy.parameters_of(engine)))):
        obstacle = "leave the GatheredParameters block first"
    if obstacle:
        raise OptionError(f"This engine cannot {action}: {obstacle}.")
