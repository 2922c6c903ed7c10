"""The registry of this process's engines, of which DeepSpeed keeps no list, and the lifecycle state of each."""

from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import Any

from torch import nn

from .. import heap
from .._compat import anatomy, group_caches, pytorch
from . import tombstone

ENGINES = heap.Registry(*anatomy.ENGINE_CLASSES, older=group_caches.backend)

_FORCED = "_deepspeed_clean_state"
_COPY = "_deepspeed_clean_copy"


class State(Enum):
    STARTING = auto()  # It has no model: the constructor has not come that far.
    FAILED = auto()  # The constructor raised.
    RUNNING = auto()
    STOPPED = auto()  # By a plain `destroy()`, or by a newer engine on its model. It still holds its memory.
    ORPHANED = auto()  # It has been collected, and this is a stand-in with its optimizer, which holds the memory.
    RELEASING = auto()  # A teardown has begun to change it, and has not finished.
    RELEASED = auto()


def state_of(engine: Any) -> State:
    if record := tombstone.record_of(engine):
        return State.RELEASING if record.report is None else State.RELEASED
    if anatomy.model_of(engine) is None:
        return State.STARTING
    if _FORCED in vars(engine):
        return vars(engine)[_FORCED]  # type: ignore[no-any-return]
    return State.STOPPED if anatomy.shows_its_end(engine) else State.RUNNING


def mark_failed(engine: Any, model: nn.Module) -> None:
    vars(engine).update({"module": model, _FORCED: State.FAILED})


def add_stand_in(engine: Any) -> None:
    vars(engine)[_FORCED] = State.ORPHANED
    ENGINES.add(engine)


def unreleased(engines: Iterable[Any]) -> Iterator[Any]:
    return (engine for engine in engines if state_of(engine) is not State.RELEASED)


def find(state: State | None = None, *, on: nn.Module | None = None) -> list[Any]:
    """The engines that have not been released, or those in one state, or on one model."""
    found = (each for each in ENGINES.all() if _COPY not in vars(each) and (on is None or model_of(each) is on))
    return list(unreleased(found)) if state is None else [each for each in found if state_of(each) is state]


def with_models(among: Iterable[Any] | None = None) -> dict[Any, nn.Module]:
    """The engines that hold memory, each with its model. `among` saves a search of the heap."""
    engines = find() if among is None else unreleased(each for each in among if _COPY not in vars(each))
    return {engine: model for engine in engines if (model := anatomy.model_of(engine)) is not None}


def model_of(engine: Any) -> nn.Module | None:
    """An engine's model, also after teardown."""
    record = tombstone.record_of(engine)
    return record.model if record else anatomy.model_of(engine)


def modules_in(model: nn.Module) -> list[nn.Module]:
    """Like `model.modules()`, but it passes through engines, destroyed ones too, to their models."""
    found: dict[nn.Module, None] = {}
    stack: list[nn.Module | None] = [model]
    while stack:
        module = stack.pop()
        if anatomy.is_engine(module):
            stack.append(model_of(module))
        elif module is not None and module not in found:
            found[module] = None
            stack += reversed(pytorch.children_of(module))
    return list(found)


def parameters_in(model: nn.Module) -> list[nn.Parameter]:
    return pytorch.parameters_of(modules_in(model))


def unlisted_copy(engine: Any) -> Any:
    """A shallow copy without the optimizer, on which an engine can be shut down after it has been emptied."""
    copy = object.__new__(type(engine))
    vars(copy).update(vars(engine), optimizer=None, **{_COPY: True})
    anatomy.mark_destroyed(copy)
    return copy
