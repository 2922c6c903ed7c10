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
    count, seen, queue = 0, {id(root)}, [root]
    for holder in queue:
        if len(seen) > _MOST_OBJECTS:
            return None
        # A function's globals lead to the whole program.
        held = (holder.__closure__, holder.__defaults__) if type(holder) is FunctionType else gc.get_referents(holder)
        for found in held:
            count += found is root
            if gc.is_tracked(found) and id(found) not in seen and not issubclass(type(found), _ENDS):
                seen.add(id(found))
                queue.append(found)
    return count
