"""Searching for holders: from the program's variables, from what only C++ holds, and from garbage."""

import gc
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import compress
from operator import not_
from types import CellType, FrameType
from typing import Any

import torch

from .. import heap
from .._compat import references
from ..reports import Holder, HolderKind
from . import introspection
from .walk import Walk

_PACKAGE = __name__.partition(".")[0]
IN_CPP = "C++ code, such as a hook, a DLPack capsule, TorchScript or an unfinished collective"
_UNTELLING = (dict, list, tuple, set, CellType, torch.Tensor)


class Search:
    """One walk of the heap, for some objects (by id) and some storages. Each has a key of the caller's choice."""

    def __init__(self, objects: dict[int, int], storages: dict[int, torch.UntypedStorage], deadline: float):
        self._storages = storages
        by_id = {references.storage_id(storage): key for key, storage in storages.items()}
        self._walk = Walk(objects, lambda found: by_id.get(references.storage_id(found)), deadline)
        # Making an array of a tensor fixes the size of its storage.
        self._walk.follows_arrays = not all(storage.resizable() for storage in storages.values())
        self._names: dict[int, str] = {}
        self._holders: dict[int, list[Holder]] = {key: [] for key in (*objects.values(), *storages)}
        self._limit = self._hits_read = 0

    @property
    def complete(self) -> bool:
        return self._walk.complete

    def run(self, limit: int, argument: object = None) -> dict[int, list[Holder]]:
        """Look from the program's variables, then from what only C++ holds, then from garbage."""
        self._limit = limit
        # A collection would free the garbage that is to be reported.
        return heap.without_collections(lambda: self._run(argument))

    def _run(self, argument: object) -> dict[int, list[Holder]]:
        try:
            everything = gc.get_objects()
            self._explore("python", _program_variables())
            if self._is_open():
                self._pass_over_own_variables(argument)
                visited = map(self._walk.origins.__contains__, map(id, everything))
                everything[:] = compress(everything, map(not_, visited))
                if not self._walk.is_exhausted(len(everything)):
                    self._explore_unreached(everything, argument)
                self._add_unexplained()
        finally:
            self._walk.forget()
            self._storages = {}
        return self._holders

    def _explore_unreached(self, rest: list[Any], argument: object) -> None:
        # A call with `*args` or `**kwargs` keeps its arguments in a tuple on the interpreter's stack.
        self._walk.close([each for each in rest if type(each) is tuple and len(each) == 1 and each[0] is argument])
        goals = list(self._walk.found.values())  # They have been reached, and not looked into.
        roots = [each for each in _held_outside(rest, goals) if id(each) not in self._walk.origins]
        # C++ holds a tensor's hooks for that tensor, which may be a member. So those come after the members.
        tensors = (each for each in rest if issubclass(type(each), references.TENSOR))
        of_tensors = {id(found) for tensor in tensors for _, found in references.of_tensor(tensor)}
        for starts in ([each for each in roots if id(each) not in of_tensors], roots):
            if self._walk.is_exhausted():
                return
            starts = [each for each in starts if id(each) not in self._walk.origins]
            self._explore("native", [(f"C++ code{introspection.describe_anonymous(each)}", each) for each in starts])
            self._pass_over_members()
        # Garbage has no roots. A chain tells most if it starts from an object of a class of the program's.
        for starts in ([each for each in rest if not issubclass(type(each), _UNTELLING)], rest):
            if self._walk.is_exhausted():
                return
            self._explore("garbage", [("", each) for each in starts if id(each) not in self._walk.origins])

    def _is_open(self) -> bool:
        return self.complete and any(len(found) < self._limit for found in self._holders.values())

    def _add(self, key: int, kind: HolderKind, path: Callable[[], str]) -> None:
        if len(self._holders[key]) < self._limit and (new := Holder(kind=kind, path=path())) not in self._holders[key]:
            self._holders[key].append(new)

    def _explore(self, kind: HolderKind, roots: list[tuple[str, object]]) -> None:
        walk = self._walk
        self._names.update((id(root), name) for name, root in reversed(roots))

        def is_done() -> bool:
            for holder, goal in walk.hits[self._hits_read :]:
                self._add(walk.goals[id(goal)], kind, lambda: self._path([*walk.chain_to(holder), goal]))  # noqa: B023
            self._hits_read = len(walk.hits)
            return not self._is_open()

        walk.admit_roots([root for _, root in roots])
        for name, root in roots:
            if id(root) in walk.found and kind == "python":
                self._add(walk.goals[id(root)], kind, name.__str__)
        walk.explore(is_done)
        is_done()

    def _path(self, chain: list[object]) -> str:
        start = self._names.get(id(chain[0])) or introspection.describe_anonymous(chain[0])
        return introspection.describe_chain(start, chain, self._walk.hidden)

    def _pass_over_own_variables(self, argument: object) -> None:
        """Pass over what only this package's variables hold, which is no finding."""
        walk = self._walk
        walk.close([self, walk, *vars(self).values(), *vars(walk).values()])
        walk.admit_roots([argument, *self._storages.values()])
        for frame in _frames(ours=True):
            walk.close([frame])
            walk.admit_roots(list(introspection.variables(frame).values()))
        walk.explore(lambda: False)
        self._hits_read = len(walk.hits)

    def _pass_over_members(self) -> None:
        """Pass over the members of something that is held.

        They are no garbage, and do not hold it by referring back.
        """
        walk = self._walk
        held = [each for each in walk.found.values() if self._holders[walk.goals[id(each)]]]
        if self._is_open():
            walk.admit_roots(list(filter(gc.is_tracked, gc.get_referents(*held))))
            walk.explore(lambda: False)
            self._hits_read = len(walk.hits)

    def _add_unexplained(self) -> None:
        """Compare PyTorch's own counts with the references that the walk has seen."""
        walk = self._walk
        hidden = Counter(id(found) for edges in walk.hidden.values() for _, found in edges)
        for key, storage in self._storages.items() if self.complete else ():
            tensors = [each for each in walk.found.values() if walk.goals[id(each)] == key and each is not storage]
            unseen_tensors = (references.tensors_on(storage) or 0) > len(tensors)
            if unseen_tensors or any(references.native_holders(each) > hidden[id(each)] for each in tensors):
                self._add(key, "native", IN_CPP.__str__)


def _frames(*, ours: bool) -> Iterator[FrameType]:
    """Yield the running frames of all threads: this package's callers of the search, or the program's."""
    # Not this module's own frames: one that refers to itself would keep its variables until a collection.
    for frame in list(map(_first_outside, sys._current_frames().values())):
        while frame is not None:
            if (str(frame.f_globals.get("__name__")).partition(".")[0] == _PACKAGE) == ours:
                yield frame
            frame = frame.f_back


def _first_outside(frame: FrameType | None) -> FrameType | None:
    while frame is not None and frame.f_globals is globals():
        frame = frame.f_back
    return frame


def _program_variables() -> list[tuple[str, object]]:
    """Return every module's globals, and then every local variable: notebooks have `__main__`'s in a local too."""
    frames = list(_frames(ours=False))
    roots = [
        (introspection.describe_variable(k, f), value)
        for f in frames
        for k, value in introspection.variables(f).items()
    ]
    spaces = [(str(frame.f_globals.get("__name__", "<globals>")), frame.f_globals) for frame in frames]
    spaces += [(name, introspection.namespace(module)) for name, module in list(sys.modules.items())]
    return [(name + introspection.GLOBALS, space) for name, space in spaces] + roots


def _held_outside(objects: list[object], others: list[object]) -> list[object]:
    """Return the objects with more references than they and the others account for: the collector's roots."""
    inside = Counter(map(id, gc.get_referents(*objects, *others)))
    probe: list[object] = [[]]
    ours = next(map(sys.getrefcount, probe))
    counts = list(map(sys.getrefcount, objects))
    return [each for each, count in zip(objects, counts, strict=True) if count - ours > inside[id(each)]]
