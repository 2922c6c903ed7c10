"""A breadth-first walk over the heap that can tell how it reached each object.

It takes objects in batches, so that nearly all the work is done by built-in functions, and remembers only the batch
that led to each. The exact parent is looked up for the few objects on a chain. The members of a very large container,
such as a data set, come last and a part at a time, so that they hold up neither the rest of the walk nor its end.
"""

import gc
import time
from collections import deque
from collections.abc import Callable, Iterable
from itertools import compress, filterfalse, repeat
from typing import Any

import torch

from .._compat import references

_BATCH = 1024
_WIDE = 2**16
MOST_OBJECTS = 2_000_000  # Remembering one takes about 100 bytes.
_ROOT = -1
_ON_THE_WAY_TO_ARRAYS = frozenset(map(id, (dict, tuple, references.ARRAY)))


class Walk:
    """`goal_of` is asked about tensors and storages, and `goals` has the ids of other objects that end a chain."""

    def __init__(self, goals: dict[int, int], goal_of: Callable[[object], int | None], deadline: float) -> None:
        self.goals, self._goal_of, self._deadline = dict(goals), goal_of, deadline
        self.hits: list[tuple[object, object]] = []  # A holder, and the goal that it refers to directly.
        self.hidden: dict[int, list[tuple[str, object]]] = {}  # By holder: its references that run through C++.
        self.found: dict[int, Any] = {}  # The goal objects met so far.
        self.origins: dict[int, int] = {}
        self.complete = True
        self.follows_arrays = False  # Looking for NumPy arrays makes the walk slower.
        self._queue: deque[list[object]] = deque()
        self._wide: deque[tuple[object, list[object]]] = (
            deque()
        )  # A large container, and its referents still to be seen.
        self._batches: list[list[object]] = []
        self._kinds: dict[int, Any] = {}  # By class id: what reads its hidden references, if anything.

    def admit_roots(self, roots: list[object]) -> None:
        self._admit({id(root): root for root in roots}, _ROOT)

    def close(self, objects: list[object]) -> None:
        """Never look into these."""
        for each in objects:
            self.origins.setdefault(id(each), _ROOT)

    def explore(self, until: Callable[[], bool]) -> None:
        """Visit what the roots lead to, apart from what has been visited before."""
        while (self._queue or self._wide) and not until():
            if self.is_exhausted():
                return
            if self._queue:
                self._visit(self._queue.popleft())
            else:
                self._visit_part_of_wide()

    def is_exhausted(self, more_objects: int = 0) -> bool:
        self.complete &= time.monotonic() <= self._deadline and len(self.origins) + more_objects <= MOST_OBJECTS
        return not self.complete

    def _visit(self, batch: list[object]) -> None:
        referents = self._referents(batch)
        if len(referents) > _WIDE:
            each_ones = [(holder, self._referents([holder])) for holder in batch]
            self._wide += (entry for entry in each_ones if len(entry[1]) > _WIDE)
            batch = [holder for holder, own in each_ones if len(own) <= _WIDE]
            referents = self._referents(batch)
            if len(referents) > _WIDE and len(batch) > 1:
                self._queue.extendleft([batch[len(batch) // 2 :], batch[: len(batch) // 2]])
                return
        self._batches.append(batch)
        worthwhile = _worth_visiting(referents, self.follows_arrays)
        self._admit(worthwhile, len(self._batches) - 1)
        if not worthwhile.keys().isdisjoint(self.found.keys()):
            for holder in batch:
                held = {id(each): each for each in self._referents([holder]) if id(each) in self.found}
                self.hits += [(holder, goal) for goal in held.values()]

    def _visit_part_of_wide(self) -> None:
        holder, left = self._wide[0]
        part = _worth_visiting(left[-_WIDE:], self.follows_arrays)
        del left[-_WIDE:]
        if not left:
            self._wide.popleft()
        self._batches.append([holder])
        self._admit(part, len(self._batches) - 1)
        self.hits += [(holder, part[key]) for key in self.found.keys() & part.keys()]

    def forget(self) -> None:
        """Drop all that the walk holds.

        The walk has visited objects that refer to it, so without this it would last until a collection.
        """
        for held in (self.hits, self.hidden, self.found, self._queue, self._wide, self._batches):
            held.clear()

    def chain_to(self, thing: object) -> list[object]:
        """Return the objects from a root to this one."""
        chain = [thing]
        while (number := self.origins[id(chain[-1])]) != _ROOT:
            parents = (each for each in self._batches[number] if id(chain[-1]) in map(id, self._referents([each])))
            if (parent := next(parents, None)) is None:  # Another thread has changed it.
                break
            chain.append(parent)
        return chain[::-1]

    def _referents(self, batch: list[object]) -> list[object]:
        referents = gc.get_referents(*batch)
        for key in filter(self.hidden.__contains__, map(id, batch)):
            referents += [found for _, found in self.hidden[key]]
        return referents

    def _admit(self, by_id: dict[int, object], origin: int) -> None:
        """Note the objects that are new, and queue those to look into."""
        keys = list(filterfalse(self.origins.__contains__, by_id))
        self.origins.update(zip(keys, repeat(origin)))
        fresh = list(map(by_id.__getitem__, keys))
        class_ids = list(map(id, map(type, fresh)))  # A metaclass may define `__hash__` and `__eq__`.
        if unknown := set(class_ids).difference(self._kinds):
            examples = dict(zip(class_ids, fresh, strict=True))
            self._kinds.update((key, _reader_for(type(examples[key]))) for key in unknown)
        for each in compress(fresh, map(self._kinds.__getitem__, class_ids)):
            self._inspect(each)
        goals = {key: by_id[key] for key in self.goals.keys() & by_id.keys()}
        self.found.update(goals)
        fresh = [each for each in fresh if id(each) not in goals] if goals else fresh
        if self._queue and len(self._queue[-1]) + len(fresh) <= _BATCH:
            self._queue[-1] += fresh
        else:
            self._queue += (fresh[start : start + _BATCH] for start in range(0, len(fresh), _BATCH))

    def _inspect(self, thing: object) -> None:
        read = self._kinds[id(type(thing))]
        if read in (references.of_tensor, _nothing) and (goal := self._goal_of(thing)) is not None:
            self.goals[id(thing)] = goal
        if hidden := list(read(thing)):
            self.hidden[id(thing)] = hidden


def _worth_visiting(objects: list[object], arrays: bool) -> dict[int, object]:
    """Return the objects to look into, by id. Most are strings and numbers, which the collector does not track.

    Nor does it track a NumPy array, or a container of nothing else, though an array can hold a tensor.
    """
    chosen = list(filter(gc.is_tracked, objects))
    if arrays:
        untracked = list(filterfalse(gc.is_tracked, objects))
        chosen += compress(untracked, map(_ON_THE_WAY_TO_ARRAYS.__contains__, map(id, map(type, untracked))))
    return dict(zip(map(id, chosen), chosen, strict=True))


def _nothing(storage: object) -> Iterable[tuple[str, object]]:
    return ()


def _reader_for(kind: type) -> Callable[[Any], Iterable[tuple[str, Any]]] | None:
    if issubclass(kind, references.TENSOR):
        return references.of_tensor
    if kind is torch.UntypedStorage:
        return _nothing
    if kind is references.ARRAY:
        return references.of_array
    return references.of_node if references.is_node_class(kind) else None
