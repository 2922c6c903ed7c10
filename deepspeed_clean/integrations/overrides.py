"""Replacing a method on one object, without a cycle that would keep that object and its model alive."""

import weakref
from collections.abc import Callable
from types import MethodType


class _Override:
    def __init__(self, owner: object, name: str, function: Callable[..., object]) -> None:
        self.owner, self.name, self.function = weakref.ref(owner), name, function
        self.shadowed = vars(owner).get(name)

    def __reduce__(self) -> tuple[object, ...]:
        return _Override, (self.owner(), self.name, self.function), {"shadowed": self.shadowed}

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        owner = self.owner()
        original = self.shadowed or MethodType(getattr(type(owner), self.name), owner)
        return self.function(owner, original, *args, **kwargs)


def is_set(owner: object, name: str) -> bool:
    return isinstance(vars(owner).get(name), _Override)


def put(owner: object, name: str, function: Callable[..., object]) -> None:
    """Send calls of `owner.name` to `function(owner, original, *args, **kwargs)`, until `remove`."""
    if not is_set(owner, name):
        vars(owner)[name] = _Override(owner, name, function)


def remove(owner: object, name: str) -> None:
    if is_set(owner, name) and (shadowed := vars(owner).pop(name).shadowed) is not None:
        vars(owner)[name] = shadowed
