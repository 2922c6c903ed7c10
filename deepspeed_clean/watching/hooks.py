"""Hearing of each phase of an engine's step. DeepSpeed's methods are wrapped only while some engine is watched."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

import torch

from .._compat import census, stepping
from ..fixes.wrapping import wrap

# On the engine, so that a full teardown, which shuts down a copy of it, finds the listeners too.
_LISTENERS = "_deepspeed_clean_listeners"


class Listener(Protocol):
    def _before(self, engine: Any, method: stepping.Method, inputs: Any) -> None: ...
    def _after(self, engine: Any, method: stepping.Method, result: Any) -> None: ...
    def _failed(self, error: BaseException) -> None: ...
    def stop(self) -> None: ...


_wrappers = ExitStack()
_listening: set[Listener] = set()


def listen(undo: ExitStack, engine: Any, listener: Listener) -> None:
    if not _listening:
        for method in stepping.methods():
            wrap(_wrappers, method.owner, method.name, functools.partial(_call, method))
        for kind in census.ENGINE_CLASSES:
            wrap(_wrappers, kind, "destroy", _destroy)
    listeners = vars(engine).setdefault(_LISTENERS, [])
    listeners.append(listener)
    _listening.add(listener)
    undo.callback(_leave, listeners, listener)


def _leave(listeners: list[Listener], listener: Listener) -> None:
    listeners.remove(listener)
    _listening.remove(listener)
    if not _listening:
        _wrappers.close()


def _call(method: stepping.Method, original: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    listeners = None if torch.compiler.is_compiling() else vars(engine).get(_LISTENERS)
    if not listeners or not isinstance(engine, method.only_for):
        return original(engine, *args, **kwargs)
    for listener in list(listeners):
        listener._before(engine, method, (args, kwargs))
    try:
        result = original(engine, *args, **kwargs)
    except BaseException as error:
        for listener in list(listeners):
            listener._failed(error)
        raise
    for listener in list(listeners):
        listener._after(engine, method, result)
    return result


def _destroy(original: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    listeners = list(vars(engine).get(_LISTENERS, ()))
    result = original(engine, *args, **kwargs)  # If it refuses, the engine runs on, and so does its watch.
    for listener in listeners:
        listener.stop()
    return result
