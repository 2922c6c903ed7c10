"""Events in the life of an engine. DeepSpeed's methods are wrapped only while something observes their event."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .._compat import methods
from .wrapping import wrap


@dataclass
class Call:
    """One call of an engine's method. The properties are the arguments of a constructor."""

    engine: Any
    method: methods.Method
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any = None

    @property
    def model(self) -> Any:
        return self.kwargs.get("model", next((arg for arg in self.args if isinstance(arg, nn.Module)), None))

    @property
    def config(self) -> Any:
        """None for an inference engine."""
        return self.kwargs.get("config_class")


Observer = Callable[[Call], AbstractContextManager[None]]


class Event:
    def __init__(self, list_methods: Callable[[], list[methods.Method]]) -> None:
        self._list_methods, self._wrappers, self._count = list_methods, ExitStack(), 0
        self._observers: list[Observer] = []
        # An engine keeps its own observers, so that a teardown, which shuts down a copy of it, finds them too.
        self._attribute = f"_deepspeed_clean_observers_of_{list_methods.__name__}"
        self._constructing: set[int] = set()

    def observe(self, undo: ExitStack, observer: Observer, engine: Any = None) -> None:
        """Until `undo` closes, run each call, or one engine's, inside `observer(call)`. Later ones are further in."""
        observers = self._observers if engine is None else vars(engine).setdefault(self._attribute, [])
        observers.append(observer)
        self._count += 1
        undo.callback(self._remove, observers, observer)
        for method in self._list_methods() if self._count == 1 else ():
            wrap(self._wrappers, method.owner, method.name, functools.partial(self._call, method))

    def _remove(self, observers: list[Observer], observer: Observer) -> None:
        observers.remove(observer)
        self._count -= 1
        if not self._count:
            self._wrappers.close()

    def _call(self, method: methods.Method, original: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        observers = [] if torch.compiler.is_compiling() else self._observers + vars(engine).get(self._attribute, [])
        if not observers or not isinstance(engine, method.only_for) or id(engine) in self._constructing:
            return original(engine, *args, **kwargs)
        call = Call(engine, method, args, kwargs)
        with ExitStack() as stack:
            if method.name == "__init__":  # A subclass calls its base class's constructor, which is no second event.
                self._constructing.add(id(engine))
                stack.callback(self._constructing.discard, id(engine))
                observers = observers if isinstance(call.model, nn.Module) else []
            for observer in observers:
                stack.enter_context(observer(call))
            call.result = original(engine, *args, **kwargs)
        return call.result


CONSTRUCTION, TRAINING, DESTRUCTION = Event(methods.construction), Event(methods.training), Event(methods.destruction)
