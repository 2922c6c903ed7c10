"""The places in which an object keeps a value: its attributes, and the containers and objects in those.

A subclass of a Trainer can keep an engine anywhere. sentence-transformers has one in each module of its loss.
"""

import logging
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import torch

from .._compat import anatomy, closures

_DEEPEST = 8
_LONGEST = 1000  # A larger container is data.
_MOST_SLOTS = 200_000
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_ENDS = (type, ModuleType, FunctionType, logging.Logger, torch.Tensor, *weakref.ProxyTypes)


class Reference(NamedTuple):
    parent: "Reference | None"
    key: Any  # A name, an index, a dictionary's key, or the descriptor of one of `__slots__`.
    value: Any

    @property
    def path(self) -> tuple[Any, ...]:
        return () if self.parent is None else (*self.parent.path, self.key)

    def get(self) -> Any:
        """Return the value now. A tuple on the way here may have been replaced."""
        if self.parent is None or not isinstance(self.value, tuple):
            return self.value
        return dict(_entries(self.parent.get()))[self.key]

    def put(self, value: Any) -> None:
        """Replace the value without running any `__setattr__`. A tuple is replaced by another."""
        assert self.parent is not None
        holder = self.parent.get()
        if isinstance(holder, tuple):
            self.parent.put(tuple.__new__(type(holder), (*holder[: self.key], value, *holder[self.key + 1 :])))
        elif isinstance(holder, dict | list | deque):
            holder[self.key] = value
        elif isinstance(self.key, MemberDescriptorType):
            self.key.__set__(holder, value)
        else:
            vars(holder)[self.key] = value


def find(root: Any, wanted: Callable[[Any], bool], passes_over: Callable[[Any], bool]) -> list[Reference]:
    """Return the wanted values, nearest first.

    Enter no engine, function or module's globals, and nothing passed over.
    """
    found: list[Reference] = []
    level, seen, count = [Reference(None, None, root)], {id(root)}, 0
    for _ in range(_DEEPEST):
        slots = (Reference(parent, *entry) for parent in level for entry in _entries(parent.value))
        deeper = []
        for slot in slots:
            if (count := count + 1) > _MOST_SLOTS:
                return found
            if type(slot.value) in _ATOMS:
                continue
            if wanted(slot.value):
                found.append(slot)
            elif _can_enter(slot.value) and id(slot.value) not in seen and not passes_over(slot.value):
                deeper.append(slot)
                if not issubclass(type(slot.value), tuple):  # Each place that has it needs a new one.
                    seen.add(id(slot.value))
        level = deeper
    return found


def _can_enter(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, dict | list | tuple | deque):
        return 0 < len(value) <= _LONGEST and not (issubclass(kind, dict) and "__builtins__" in value)
    return not issubclass(kind, (*_ENDS, *anatomy.ENGINE_CLASSES)) and not closures.is_deepspeeds(kind)


def _entries(holder: Any) -> Iterable[tuple[Any, Any]]:
    kind: type = type(holder)
    if issubclass(kind, dict):
        return list(dict.items(holder))
    if issubclass(kind, list | tuple | deque):
        return list(enumerate(holder))
    entries: list[tuple[object, object]] = []
    with suppress(AttributeError):
        entries += object.__getattribute__(holder, "__dict__").items()
    for base in (base for base in kind.__mro__ if vars(base).get("__slots__")):
        for member in (member for member in vars(base).values() if type(member) is MemberDescriptorType):
            with suppress(AttributeError):  # It is not set.
                entries.append((member, member.__get__(holder)))
    return entries
