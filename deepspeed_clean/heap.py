"""Python's heap: finding instances, and choosing when the garbage collector runs."""

import gc
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any, TypeVar

T = TypeVar("T")

_FEW_CLASSES = 24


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

    def __init__(self, *classes: type, older: Callable[[], object] = lambda: None) -> None:
        """`older` gives an object that was made before any instance, or None."""
        self._classes, self._older = classes, older
        self._known: weakref.WeakValueDictionary[int, object] | None = None

    @property
    def is_kept(self) -> bool:
        return self._known is not None

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Keep the registry during this block, in which each new instance must be passed to `add`."""
        self._known = weakref.WeakValueDictionary({id(each): each for each in self.all()})
        try:
            yield
        finally:
            self._known = None

    def add(self, instance: object) -> None:
        if self._known is not None:
            self._known[id(instance)] = instance

    def all(self) -> list[Any]:
        if self._known is not None:
            return list(self._known.values())
        if (older := self._older()) is None:
            return instances(*self._classes)
        found = instances(*self._classes, type(older))
        if all(each is not older for each in found):  # `gc.freeze()`, which vLLM calls, may have hidden instances too.
            gc.unfreeze()
            found = instances(*self._classes)
        return [each for each in found if issubclass(type(each), self._classes)]


def without_garbage(find: Callable[[], T], may_be_garbage: Callable[[T], object] = bool) -> T:
    """Return what `find` returns. If that is not empty, run `gc.collect()` and ask `find` again.

    Ranks collect at different times, so an object that only awaits collection would make them disagree.
    """
    if not may_be_garbage(found := find()):
        return found
    del found
    gc.collect()
    return find()


def without_collections(action: Callable[[], T]) -> T:
    """Run the action while no collection starts by itself. `gc.collect()` still works.

    A context manager would leave the collector off after an interrupt in its own entry or exit.
    """
    restore = gc.enable if gc.isenabled() else gc.isenabled  # The action may switch it on, as DeepSpeed's end does.
    try:
        try:
            gc.disable()
            return action()
        finally:
            restore()
    finally:
        restore()
