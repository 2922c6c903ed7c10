"""Lets the other fixes act around the construction of every engine, of whatever class."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any

from torch import nn

from .._compat import census, closures
from .wrapping import wrap


@dataclass(frozen=True)
class Build:
    engine: Any
    model: nn.Module
    config: Any  # None for an inference engine.
    client_optimizer: Any


Observer = Callable[[Build], AbstractContextManager[None]]

_observers: list[Observer] = []
_under_way: set[int] = set()


def observe(undo: ExitStack, observer: Observer) -> None:
    """Until `undo` closes, run each constructor inside `observer(build)`. Earlier observers are further out."""
    _observers.append(observer)
    undo.callback(_observers.remove, observer)


def apply(undo: ExitStack) -> None:
    for kind in census.family(census.ENGINE_CLASSES):
        if closures.is_deepspeeds(kind) and "__init__" in vars(kind):
            wrap(undo, kind, "__init__", _construct)


def _construct(original: Callable[..., None], engine: Any, /, *args: Any, **kwargs: Any) -> None:
    model = kwargs.get("model", next((arg for arg in args if isinstance(arg, nn.Module)), None))
    if id(engine) in _under_way or not isinstance(model, nn.Module):  # A subclass is calling its base class.
        original(engine, *args, **kwargs)
        return
    build = Build(engine, model, kwargs.get("config_class"), kwargs.get("optimizer"))
    with ExitStack() as stack:
        _under_way.add(id(engine))
        stack.callback(_under_way.discard, id(engine))
        for observer in list(_observers):
            stack.enter_context(observer(build))
        original(engine, *args, **kwargs)
