"""Finding this process's engines, of which DeepSpeed keeps no list."""

import gc
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any

from deepspeed.inference.engine import InferenceEngine
from deepspeed.runtime.engine import DeepSpeedEngine

from .engines import is_running, is_stand_in, model_of

ENGINE_CLASSES: tuple[type, ...] = (DeepSpeedEngine, InferenceEngine)
_FEW_CLASSES = 24


def is_engine(thing: Any) -> bool:
    return isinstance(thing, ENGINE_CLASSES)


def family(classes: Iterable[type]) -> list[type]:
    """The classes and all their subclasses."""
    found = dict.fromkeys(classes)
    queue = list(found)
    while queue:
        subclasses: list[type] = type.__subclasses__(queue.pop())
        fresh = [subclass for subclass in subclasses if subclass not in found]
        found.update(dict.fromkeys(fresh))
        queue += fresh
    return list(found)


def instances(*classes: type) -> list[Any]:
    """Search the heap for instances, which is much cheaper than a collection."""
    kinds = family(classes)
    if not kinds:
        return []
    # Each instance refers to its class. But `get_referrers` compares every reference with every class.
    candidates = gc.get_referrers(*kinds) if len(kinds) <= _FEW_CLASSES else gc.get_objects()
    wanted = set(map(id, kinds))
    return list(compress(candidates, map(wanted.__contains__, map(id, map(type, candidates)))))


class Register:
    """The instances of some classes. While `patch()` keeps the register, listing them needs no search of the heap."""

    def __init__(self, *classes: type) -> None:
        self._classes = classes
        self._known: weakref.WeakValueDictionary[int, Any] | None = None

    @property
    def is_kept(self) -> bool:
        return self._known is not None

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Inside this block, each new instance must be passed to `add`."""
        self._known = weakref.WeakValueDictionary({id(each): each for each in self.all()})
        try:
            yield
        finally:
            self._known = None

    def add(self, instance: Any) -> None:
        if self._known is not None:
            self._known[id(instance)] = instance

    def all(self) -> list[Any]:
        return instances(*self._classes) if self._known is None else list(self._known.values())


REGISTER = Register(*ENGINE_CLASSES)


def engines() -> list[Any]:
    """Every engine that exists, destroyed ones too."""
    return REGISTER.all()


def running() -> list[Any]:
    return list(filter(is_running, engines()))


def with_models() -> dict[Any, Any]:
    """The engines that no full teardown has emptied, each with its model."""
    found = {engine: model_of(engine) for engine in engines() if not is_stand_in(engine)}
    return {engine: model for engine, model in found.items() if model is not None}
