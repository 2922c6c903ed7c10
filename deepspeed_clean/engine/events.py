"""Wrapping DeepSpeed's methods, and the events in an engine's life. Those are wrapped only while they are observed."""

import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any, cast

import torch
import wrapt
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.engine import DeepSpeedEngine
from torch import nn

from .._compat import methods, process
from ..errors import DeepSpeedCleanError
from .view import Engine

_inactive: weakref.WeakSet[Callable[..., object]] = weakref.WeakSet()


@dataclass
class MethodCall:
    """One call of an engine's method. The properties are the arguments of a constructor."""

    engine: Engine
    method: methods.Method
    args: tuple[object, ...]
    kwargs: dict[str, object]
    result: object = None

    @property
    def model(self) -> Any:
        return self.kwargs.get("model", next((arg for arg in self.args if isinstance(arg, nn.Module)), None))

    @property
    def config(self) -> DeepSpeedConfig | None:
        """Return DeepSpeed's configuration object. An inference engine has none."""
        return self.kwargs.get("config_class")


Observer = Callable[[MethodCall], AbstractContextManager[None]]


class Event:
    def __init__(self, list_methods: Callable[[], list[methods.Method]]) -> None:
        self._list_methods, self._wrappers, self._count = list_methods, ExitStack(), 0
        self._observers: list[Observer] = []
        self._constructing: set[int] = set()

    def observe(self, undo: ExitStack, observer: Observer, engine: Engine | None = None) -> None:
        """Run each call, or one engine's, inside `observer(call)`, until `undo` closes.

        Later observers are further in.
        """
        observers = self._observers if engine is None else self._observers_of(engine)
        observers.append(observer)
        self._count += 1
        undo.callback(self._remove, observers, observer)
        for method in self._list_methods() if self._count == 1 else ():
            wrap(self._wrappers, method.owner, method.name, functools.partial(self._call, method))

    def _observers_of(self, engine: Engine) -> list[Observer]:
        """Return an engine's own observers. A teardown shuts down a copy of the engine, which has them too."""
        return cast(list[Observer], engine.bookkeeping.observers.setdefault(self, []))

    def _remove(self, observers: list[Observer], observer: Observer) -> None:
        observers.remove(observer)
        self._count -= 1
        if not self._count:
            self._wrappers.close()

    def _call(
        self,
        method: methods.Method,
        original: Callable[..., object],
        engine: DeepSpeedEngine,
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        observers = [] if torch.compiler.is_compiling() else self._observers + self._observers_of(Engine(engine))
        if not observers or not isinstance(engine, method.only_for) or id(engine) in self._constructing:
            return original(engine, *args, **kwargs)
        call = MethodCall(Engine(engine), method, args, kwargs)
        with ExitStack() as stack:
            if method.name == "__init__":  # A subclass calls its base class's constructor, which is no second event.
                self._constructing.add(id(engine))
                stack.callback(self._constructing.discard, id(engine))
                observers = observers if isinstance(call.model, nn.Module) else []
            for observer in observers:
                stack.enter_context(observer(call))
            call.result = original(engine, *args, **kwargs)
        return call.result


class Guard:
    """Observers that last as long as this object. Kept in an engine's bookkeeping, they end at its teardown."""

    def __init__(self) -> None:
        self.undo = ExitStack()
        weakref.finalize(self, self.undo.close)


def wrap(undo: ExitStack, owner: Any, name: str, wrapper: Callable[..., object]) -> None:
    """Send calls of `owner.name` to `wrapper(original, *args, **kwargs)`, until `undo` closes."""
    slots = process.slots_of(owner, name)
    if slots[0] not in vars(owner):
        raise DeepSpeedCleanError(f"This release of DeepSpeed is not supported: it has no {owner.__name__}.{name}.")
    original = vars(owner)[slots[0]]
    active = True

    @functools.wraps(original)
    def replacement(*args: object, **kwargs: object) -> object:
        return wrapper(original, *args, **kwargs) if active else original(*args, **kwargs)

    def restore() -> None:
        # If someone has wrapped the replacement in turn, it stays in their chain and only passes calls on.
        nonlocal active
        active, beneath = False, original
        _inactive.add(replacement)
        while type(beneath) is FunctionType and beneath in _inactive:  # Or they would pile up, run after run.
            beneath = vars(beneath)["__wrapped__"]
        for slot in slots:
            if vars(owner).get(slot) is installed:
                setattr(owner, slot, beneath)

    installed = staticmethod(replacement) if isinstance(original, staticmethod) else replacement
    setattr(owner, slots[0], installed)
    undo.callback(restore)


def override(undo: ExitStack, owner: type, name: str, value: object) -> None:
    """Give a class an attribute in place of one that it inherits, until `undo` closes."""
    setattr(owner, name, value)
    undo.callback(delattr, owner, name)


def apply_on_import(undo: ExitStack, name: str, apply: Callable[[ExitStack, Any], None]) -> None:
    """Call `apply(undo, module)` once that module is imported, unless `undo` has closed by then."""
    wanted = [undo.enter_context(ExitStack())]
    undo.callback(wanted.clear)  # An import hook cannot be taken back.

    def hook(module: ModuleType) -> None:
        for late in wanted:
            apply(late, module)

    wrapt.register_post_import_hook(hook, name)


CONSTRUCTION, TRAINING, DESTRUCTION = Event(methods.construction), Event(methods.training), Event(methods.destruction)
