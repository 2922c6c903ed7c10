"""Putting a chain of references into the words of the program that made it: `train.CACHE['best'][0]`."""

import gc
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress, count
from types import AsyncGeneratorType, CellType, CoroutineType, FrameType, FunctionType, GeneratorType
from typing import Any

from . import introspection
from .introspection import class_name

_FRAME_OF = {GeneratorType: "gi_frame", CoroutineType: "cr_frame", AsyncGeneratorType: "ag_frame"}
_LONGEST_KEY = 60
GLOBALS = ".__dict__"  # After a module's name, it names that module's variables.
_REWRITES = (
    (re.compile(r"\.__dict__\['(\w+)'\]"), r".\1"),
    (re.compile(r"\._(?:modules|parameters|buffers)\['(\d+)'\]"), r"[\1]"),
    (re.compile(r"\._(?:modules|parameters|buffers)\['(\w+)'\]"), r".\1"),
    (re.compile(r"(?:\.tb_next)*\.tb_frame(?:\.f_back)*"), ""),
)


def describe(start: str, chain: Sequence[Any], hidden: Mapping[int, list[tuple[str, Any]]]) -> str:
    """`start` names the first object of the chain. `hidden` has the references that run through C++."""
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


def variable(name: str, frame: FrameType) -> str:
    return f"<local {name} of {frame.f_code.co_name}()>"


def anonymous(thing: Any) -> str:
    return f"<function {thing.__name__}>" if type(thing) is FunctionType else f"<{class_name(thing)}>"


def _references(holder: Any, wanted: Mapping[int, int]) -> Iterator[tuple[str, Any]]:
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
        yield from ((variable(name, frame), value) for name, value in introspection.variables(frame).items())
    yield from ((f".{name}", value) for name, value in introspection.attributes(holder) if type(name) is str)


def _key(key: Any) -> str:
    """Only the built-in types are shown, since the `repr` of any other could do anything."""
    if type(key) is tuple:
        return f"({', '.join(map(_key, key))}{',' * (len(key) == 1)})"
    if type(key) is int and key.bit_length() > 256:
        return "<int>"
    if any(type(key) is kind for kind in (str, bytes, int, float, bool, type(None))):
        shown = repr(key)
        return shown if len(shown) <= _LONGEST_KEY else f"{shown[:_LONGEST_KEY]}..."
    return anonymous(key)
