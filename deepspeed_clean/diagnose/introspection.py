"""Reading objects and frames, and naming a chain of references as the program would: `train.CACHE['best'][0]`.

It runs none of their code, and leaves no reference behind.
"""

import contextlib
import gc
import inspect
import re
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress, count
from types import (
    AsyncGeneratorType,
    CellType,
    CoroutineType,
    FrameType,
    FunctionType,
    GeneratorType,
    GetSetDescriptorType,
    MemberDescriptorType,
)
from typing import Any

from . import introspection

# Computed by C code that only reads a field.
_HARMLESS = frozenset(
    {"__defaults__", "__kwdefaults__", "__traceback__", "__context__", "__cause__", "args", "tb_next", "f_back"}
)

_FRAME_OF = {GeneratorType: "gi_frame", CoroutineType: "cr_frame", AsyncGeneratorType: "ag_frame"}
_LONGEST_KEY = 60
GLOBALS = ".__dict__"  # After a module's name, it names that module's variables.
_REWRITES = (
    (re.compile(r"\.__dict__\['(\w+)'\]"), r".\1"),
    (re.compile(r"\._(?:modules|parameters|buffers)\['(\d+)'\]"), r"[\1]"),
    (re.compile(r"\._(?:modules|parameters|buffers)\['(\w+)'\]"), r".\1"),
    (re.compile(r"(?:\.tb_next)*\.tb_frame(?:\.f_back)*"), ""),
)


def class_name(thing: object) -> str:
    return str(vars(type)["__name__"].__get__(type(thing)))


def _descriptors(thing: object) -> Iterator[tuple[str, Any]]:
    """Yield the attributes that the interpreter itself implements for the thing's class."""
    for kind in vars(type)["__mro__"].__get__(type(thing)):
        for name, member in vars(type)["__dict__"].__get__(kind).items():
            if type(member) is MemberDescriptorType or type(member) is GetSetDescriptorType:
                yield name, member


def namespace(thing: Any) -> Any:
    """Return the thing's `__dict__`, or an empty one."""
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


def variables(frame: FrameType) -> dict[str, object]:
    """Return a copy of a function's local variables. A module's frame has none: its variables are its globals."""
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


def describe_chain(start: str, chain: Sequence[object], hidden: Mapping[int, list[tuple[str, object]]]) -> str:
    """Name a chain. `start` names its first object, and `hidden` has the references that run through C++."""
    path, index = start, 0
    while index < len(chain) - 1:
        # An attribute or a closure's variable is reached through a dictionary or a cell, which is not worth naming.
        ahead = {id(each): index + step for step, each in enumerate(chain[index + 1 : index + 4], 1)}
        named = [*hidden.get(id(chain[index]), ()), *_references(chain[index], ahead)]
        steps = [(ahead[id(found)], label) for label, found in named if id(found) in ahead]
        index, label = max(steps, key=lambda step: step[0], default=(index + 1, f"<{class_name(chain[index + 1])}>"))
        path += label
    for pattern, replacement in _REWRITES:
        path = pattern.sub(replacement, path)
    return path


def describe_variable(name: str, frame: FrameType) -> str:
    return f"<local {name} of {frame.f_code.co_name}()>"


def describe_anonymous(thing: object) -> str:
    return f"<function {thing.__name__}>" if type(thing) is FunctionType else f"<{class_name(thing)}>"


def _references(holder: Any, wanted: Mapping[int, int]) -> Iterator[tuple[str, object]]:
    kind = type(holder)
    if issubclass(kind, dict):
        for key, value in list(dict.items(holder)):
            if id(value) in wanted:
                yield f"[{_key(key)}]", value
            elif id(key) in wanted:
                yield "<as a key>", key
    for sequence in (list, tuple, deque):
        if issubclass(kind, sequence):
            entries = list(sequence.__iter__(holder))
            indexes = compress(count(), map(wanted.__contains__, map(id, entries)))
            yield from ((f"[{index}]", entries[index]) for index in indexes)
    if issubclass(kind, (set, frozenset)):
        yield from (("<member>", entry) for entry in gc.get_referents(holder))
    if kind is FunctionType:
        for name, cell in zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True):
            yield from ((f"<closure {name}>", found) for found in gc.get_referents(cell))
    if kind is CellType:
        yield from ((".cell_contents", found) for found in gc.get_referents(holder))
    frame = next((getattr(holder, name) for each, name in _FRAME_OF.items() if kind is each), holder)
    if type(frame) is FrameType:
        yield from ((describe_variable(name, frame), value) for name, value in introspection.variables(frame).items())
    yield from ((f".{name}", value) for name, value in introspection.attributes(holder) if type(name) is str)


def _key(key: object) -> str:
    """Show a dictionary's key. Only the built-in types are shown, since the `repr` of any other could do anything."""
    if type(key) is tuple:
        return f"({', '.join(map(_key, key))}{',' * (len(key) == 1)})"
    if type(key) is int and key.bit_length() > 256:
        return "<int>"
    if any(type(key) is kind for kind in (str, bytes, int, float, bool, type(None))):
        shown = repr(key)
        return shown if len(shown) <= _LONGEST_KEY else f"{shown[:_LONGEST_KEY]}..."
    return describe_anonymous(key)
