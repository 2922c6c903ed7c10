"""Finding this process's engines, of which DeepSpeed keeps no list."""

import gc
import weakref
from collections.abc import Iterable
from itertools import compress
from typing import Any

from deepspeed.inference.engine import InferenceEngine
from deepspeed.runtime.engine import DeepSpeedEngine

from .engines import is_running, is_stand_in, model_of

ENGINE_CLASSES: tuple[type, ...] = (DeepSpeedEngine, InferenceEngine)
_FEW_CLASSES = 24

# Filled while patch() is on, which saves a search of the heap at each teardown.
_tracked: "weakref.WeakValueDictionary[int, Any] | None" = None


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


def engines() -> list[Any]:
    """Every engine that exists, destroyed ones too."""
    return instances(*ENGINE_CLASSES) if _tracked is None else list(_tracked.values())


def running() -> list[Any]:
    return list(filter(is_running, engines()))


def with_models() -> dict[Any, Any]:
    """The engines that no full teardown has emptied, each with its model."""
    found = {engine: model_of(engine) for engine in engines() if not is_stand_in(engine)}
    return {engine: model for engine, model in found.items() if model is not None}


def is_tracking() -> bool:
    return _tracked is not None


def start_tracking() -> None:
    global _tracked
    _tracked = weakref.WeakValueDictionary({id(engine): engine for engine in engines()})


def track(engine: Any) -> None:
    if _tracked is not None:
        _tracked[id(engine)] = engine


def stop_tracking() -> None:
    global _tracked
    _tracked = None
