"""Finding the Python container behind growth that is in no tensor."""

import gc
import sys
from collections import deque
from itertools import compress, islice
from typing import Any

_LENGTHS = {id(kind): kind.__len__ for kind in (list, dict, set, deque)}
_FEWEST_ITEMS = 4
_ITEMS_WEIGHED = 8
_PARTS_WEIGHED = 10_000


def _all() -> dict[int, Any]:
    everything = gc.get_objects()
    # The collector does not track a dictionary of strings and bytes, but it tracks what refers to one.
    everything += gc.get_referents(*everything)
    found = list(compress(everything, map(_LENGTHS.__contains__, map(id, map(type, everything)))))
    return dict(zip(map(id, found), found, strict=True))


def lengths() -> dict[int, int]:
    """By id. Searches the heap."""
    return {key: length for key, each in _all().items() if (length := len(each)) >= _FEWEST_ITEMS}


def fastest_growing(earlier: dict[int, int]) -> tuple[Any, int]:
    """The container that has gained the most bytes since `lengths()`, and about how many. Searches the heap."""
    grown = [(each, len(each) - earlier[key]) for key, each in _all().items() if len(each) > earlier.get(key, 2**63)]
    gains = [(each, count * _item_bytes(each)) for each, count in grown if each is not earlier]
    return max(gains, key=lambda gain: gain[1], default=(None, 0))


def _item_bytes(container: Any) -> int:
    """The mean size of the newest items, with their parts."""
    items = container.values() if type(container) is dict else container
    queue = list(islice(items if type(container) is set else reversed(items), _ITEMS_WEIGHED))
    count, seen = len(queue), {}
    for part in islice(queue, _PARTS_WEIGHED):
        # Classes, modules and functions lead to the whole program.
        if id(part) not in seen and not callable(part) and type(part) is not type(sys):
            seen[id(part)] = sys.getsizeof(part, 0)
            queue += gc.get_referents(part)[:_PARTS_WEIGHED] if len(queue) < _PARTS_WEIGHED else ()
    return sum(seen.values()) // max(count, 1)
