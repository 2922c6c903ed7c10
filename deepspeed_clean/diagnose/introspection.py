"""Reading objects and frames without running their code, and without leaving a reference behind."""

import contextlib
import inspect
import sys
from collections.abc import Iterator
from types import FrameType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

# Computed by C code that only reads a field.
_HARMLESS = frozenset(
    {"__defaults__", "__kwdefaults__", "__traceback__", "__context__", "__cause__", "args", "tb_next", "f_back"}
)


def class_name(thing: Any) -> str:
    return str(vars(type)["__name__"].__get__(type(thing)))


def _descriptors(thing: Any) -> Iterator[tuple[str, Any]]:
    """The attributes that the interpreter itself implements for the thing's class."""
    for kind in vars(type)["__mro__"].__get__(type(thing)):
        for name, member in vars(type)["__dict__"].__get__(kind).items():
            if type(member) is MemberDescriptorType or type(member) is GetSetDescriptorType:
                yield name, member


def namespace(thing: Any) -> Any:
    """Its `__dict__`, or an empty one."""
    for name, member in _descriptors(thing):
        if name == "__dict__":
            with contextlib.suppress(AttributeError, TypeError):
                return member.__get__(thing)
    return {}


def attributes(thing: Any) -> Iterator[tuple[str, Any]]:
    state = namespace(thing)
    yield from list(dict.items(state) if issubclass(type(state), dict) else state.items())
    for name, member in _descriptors(thing):
        if type(member) is MemberDescriptorType or name in _HARMLESS:
            with contextlib.suppress(AttributeError, TypeError):  # An empty slot.
                yield name, member.__get__(thing)


def variables(frame: FrameType) -> dict[str, Any]:
    """A copy of a function's local variables. Empty for a module's frame, whose variables are its globals."""
    shown = frame.f_locals
    if shown is frame.f_globals:
        return {}
    found = dict(shown) if type(shown) is dict or sys.version_info >= (3, 13) else {}
    # Before Python 3.13 the frame keeps `f_locals`, a copy that would outlive a later `del`. It is emptied unless it
    # is in use: by a debugger, which writes it back, or as someone's `locals()`.
    is_copy = type(shown) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.gettrace() is sys.getprofile() is frame.f_trace is None and sys.getrefcount(shown) <= 3:
        code = frame.f_code
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            shown.pop(name, None)
    return found
