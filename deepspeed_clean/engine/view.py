"""The typed view of an engine. It reads the engine anew each time, since without `patch()` that changes unseen."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from torch import nn

from .._compat import anatomy, fp8, methods, modules, parallel, pytorch
from ..errors import OptionError
from ..memory.parked import Buffer
from ..reports import Role, TeardownReport

ATTRIBUTE = "_deepspeed_clean"


class State(Enum):
    STARTING = auto()  # It has no model: the constructor has not come that far.
    FAILED = auto()  # The constructor raised.
    RUNNING = auto()
    STOPPED = auto()  # By a plain `destroy()`, or by a newer engine on its model. It still holds its memory.
    ORPHANED = auto()  # It has been collected, and this is a stand-in with its optimizer, which holds the memory.
    RELEASING = auto()  # A teardown has begun to change it, and has not finished.
    RELEASED = auto()


@dataclass
class TeardownRecord:
    """All that an engine keeps from the moment when its teardown starts to change it."""

    model: nn.Module  # The engine may be all that its user has kept.
    stage: int
    splits: list[str]
    order: tuple[int, int]
    made_at: str | None
    config: object  # As it was given to `deepspeed.initialize`, for a framework that starts the engine again.
    trained: bool  # Whether it had an optimizer.
    unfinished: object  # What another call needs to finish the teardown; None once it is done.
    tear_down: Callable[..., TeardownReport]  # Makes that call.
    report: TeardownReport | None = None


@dataclass
class Bookkeeping:
    """All that this package keeps on an engine. A teardown drops everything but its own record."""

    number: int = 0  # This and the next three are known only under `patch()`.
    made_at: str | None = None
    user_settings: modules.UserSettings | None = None
    user_attributes: dict[torch.Tensor, dict[str, object]] = field(default_factory=dict)
    last_loss: Callable[[], torch.Tensor | None] = lambda: None
    weights_after_update: object = None  # Enough to tell whether they have been edited since.
    replica_baseline: object = None  # Enough to tell whether the ranks had equal weights before a failed step.
    frozen_at_start: list[nn.Parameter] = field(default_factory=list)
    # Those that were frozen in the last pass, and whether in every pass since the last update. None: there was none.
    frozen_in_backward: dict[nn.Parameter, bool] | None = None
    is_in_backward: bool = False  # It stays so after a pass that raised.
    first_nodes: dict[str, int] = field(default_factory=dict)  # In autograd, after the last "update" and "forward".
    forced_state: State | None = None
    is_copy: bool = False
    observers: dict[object, list[Callable[..., object]]] = field(default_factory=dict)  # By event.
    roles_asleep: frozenset[Role] = frozenset()
    sleep_guard: object = None
    group_guard: object = None
    restore_guard: object = None  # Only while it has a part of a portable snapshot.
    # Pinned, and kept for the next sleep: by the address of an extent, or by a role.
    idle_buffers: dict[Role | int, Buffer] = field(default_factory=dict)
    snapshots: dict[object, object] = field(default_factory=dict)  # Here, so that none keeps the engine alive.
    teardown: TeardownRecord | None = None


@dataclass(frozen=True)
class Engine:
    """A DeepSpeed engine in any state. Two views of one engine are equal. `raw` is for the functions of `_compat`."""

    raw: DeepSpeedEngine

    @property
    def bookkeeping(self) -> Bookkeeping:
        state = vars(self.raw)
        found: Bookkeeping = state.get(ATTRIBUTE) or state.setdefault(ATTRIBUTE, Bookkeeping())
        return found

    @property
    def record(self) -> TeardownRecord | None:
        return self.bookkeeping.teardown

    @property
    def state(self) -> State:
        if self.record:
            return State.RELEASING if self.record.report is None else State.RELEASED
        if anatomy.model_of(self.raw) is None:
            return State.STARTING
        return self.bookkeeping.forced_state or (State.STOPPED if anatomy.has_stopped(self.raw) else State.RUNNING)

    @property
    def is_running(self) -> bool:
        return self.state is State.RUNNING

    @property
    def has_model(self) -> bool:
        return self.record is not None or anatomy.model_of(self.raw) is not None

    @property
    def model(self) -> nn.Module:
        """Return the model as `deepspeed.initialize` was given it, also after a teardown."""
        model = self.record.model if self.record else anatomy.model_of(self.raw)
        if model is None:
            raise OptionError(
                "This engine has no model: its constructor did not finish, or its `module` was removed. "
                "Pass the model."
            )
        return model

    @property
    def stage(self) -> int:
        return self.record.stage if self.record else anatomy.stage_of(self.raw)

    @property
    def splits(self) -> list[str]:
        """Return the kinds of parallelism that leave this rank with only a part of the model."""
        return self.record.splits if self.record else parallel.splits(modules_in(self.model), self.raw)

    @property
    def order(self) -> tuple[int, int]:
        """Return a key that sorts engines from old to new, alike on every rank.

        Those that have no hooks and were made without `patch()` tie.
        """
        return self.record.order if self.record else (self.bookkeeping.number, anatomy.birth_order(self.raw))

    @property
    def made_at(self) -> str | None:
        return (self.record or self.bookkeeping).made_at

    @property
    def trains(self) -> bool:
        return anatomy.trains(self.raw)

    @property
    def updates(self) -> int:
        return methods.updates(self.raw)

    @property
    def roles_asleep(self) -> frozenset[Role]:
        return self.bookkeeping.roles_asleep

    @property
    def parts(self) -> dict[str, object]:
        """Return the engine and the objects that hold its state, by the path that leads to each."""
        return anatomy.parts_of(self.raw)

    @property
    def offload(self) -> DeepSpeedZeRoOffload | None:
        return anatomy.offload_of(self.raw)

    @property
    def params(self) -> list[nn.Parameter]:
        """Return every parameter that the engine may have changed, also one that has left the model since."""
        return anatomy.parameters_of(self.raw)

    @property
    def stepped_params(self) -> list[nn.Parameter]:
        """Return the parameters that the engine updates."""
        return anatomy.parameters_stepped(self.raw)

    @property
    def mastered_params(self) -> list[nn.Parameter]:
        """Return the parameters that DeepSpeed's own optimizer has taken over, and keeps master weights for."""
        return anatomy.trained_parameters(self.raw)

    def view_flat_buffers(self, params: Iterable[torch.Tensor]) -> list[torch.UntypedStorage]:
        """Make the FP8 weights among these parameters ordinary views, and return the storages that they had."""
        return fp8.view_flat_buffers(anatomy.wrapper_of(self.raw), params)


def engines_among(things: Iterable[object]) -> list[Engine]:
    return [Engine(each) for each in things if anatomy.is_engine(each)]


def unreleased(engines: Iterable[Engine]) -> list[Engine]:
    return [engine for engine in engines if engine.state is not State.RELEASED]


def oldest_first(engines: Iterable[Engine]) -> list[Engine]:
    found = list(engines)
    return sorted(found, key=lambda engine: engine.order) if len(found) > 1 else found  # The key walks the model.


def without_engine(module: nn.Module) -> nn.Module:
    """Return an engine's model, and any other module itself."""
    return Engine(module).model if anatomy.is_engine(module) else module


def modules_in(model: nn.Module) -> list[nn.Module]:
    """Return what `model.modules()` gives, but pass through engines, destroyed ones too, to their models."""
    return pytorch.modules_of(
        model, anatomy.ENGINE_CLASSES, lambda raw: Engine(raw).model if Engine(raw).has_model else None
    )


def parameters_in(model: nn.Module) -> list[nn.Parameter]:
    return pytorch.parameters_of(modules_in(model))
