"""Python's heap: finding instances, counting references, and choosing when the garbage collector runs."""

import gc
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import compress
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_FEW_CLASSES = 24
_MOST_OBJECTS = 1_000_000
_ENDS = (type, ModuleType, torch.Tensor)


def with_subclasses(classes: Iterable[type]) -> list[type]:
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
    kinds = with_subclasses(classes)
    if not kinds:
        return []
    # Each instance refers to its class. But `get_referrers` compares every reference with every class.
    candidates = gc.get_referrers(*kinds) if len(kinds) <= _FEW_CLASSES else gc.get_objects()
    wanted = set(map(id, kinds))
    return list(compress(candidates, map(wanted.__contains__, map(id, map(type, candidates)))))


class Registry:
    """The instances of some classes. While `patch()` keeps the registry, listing them needs no search of the heap."""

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


def without_garbage(find: Callable[[], T], may_be_garbage: Callable[[T], object] = bool) -> T:
    """What `find` returns. If that is not empty, `gc.collect()` runs and `find` is asked again.

    Ranks collect at different times, so an object that only awaits collection would make them disagree.
    """
    if not may_be_garbage(found := find()):
        return found
    del found
    gc.collect()
    return find()


@contextmanager
def collector_paused() -> Iterator[None]:
    """No collection starts by itself inside this block. `gc.collect()` still works."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def cyclic_references(root: Any) -> int | None:
    """How many references to an object come from what it refers to, such as a bound method that it stores.

    Those do not keep it from the collector. None if there is too much to search.
    """
    count, seen, level = 0, {id(root)}, [root]
    while level:  # A level at a time, so that built-in functions do nearly all the work.
        if len(seen) > _MOST_OBJECTS:
            return None
        # A function's globals lead to the whole program.
        functions = [each for each in level if type(each) is FunctionType]
        held = gc.get_referents(*(each for each in level if type(each) is not FunctionType))
        held += (part for function in functions for part in (function.__closure__, function.__defaults__))
        tracked = list(filter(gc.is_tracked, held))
        ids = list(map(id, tracked))
        count += ids.count(id(root))
        by_id = dict(zip(ids, tracked, strict=True))
        fresh = by_id.keys() - seen
        seen |= fresh
        level = [each for each in map(by_id.__getitem__, fresh) if not issubclass(type(each), _ENDS)]
    return count
