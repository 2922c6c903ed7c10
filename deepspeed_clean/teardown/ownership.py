"""Telling whether anything but a destroyed engine keeps its model alive."""

import gc
from types import FunctionType, ModuleType
from typing import Any

import torch

_MOST_OBJECTS = 1_000_000
_ENDS = (type, ModuleType, torch.Tensor)


def references_to_itself(root: Any) -> int | None:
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
