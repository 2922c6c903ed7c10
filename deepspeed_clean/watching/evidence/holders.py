"""Naming the few variables behind many leaked storages or graphs, or the container behind other growth."""

import gc
import re
import sys
import time
from collections import defaultdict, deque
from itertools import compress, islice
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import Node

from ... import heap
from ..._compat import autograd, references
from ...diagnose.search import IN_CPP, Search
from ...reports import Holder
from .storages import StorageSet

_SECONDS = 10
_NOT_REACHED = "garbage that gc.collect() frees, or something that the search of this large heap did not reach"
_MOST_STORAGES = 256
_NODE_BYTES = 600  # A node with its edges and the descriptions of its inputs, roughly.
_GENERALIZATIONS = (
    (re.compile(r"\.grad_fn.*"), ""),
    (re.compile(r"\[[^\[\]]*\d[^\[\]]*\]"), "[*]"),  # The entries of one container.
    (re.compile(r"((?:\.\w+|\[[^\[\]]*\]){1,3}?)\1{2,}"), r"\1"),  # The links of one chain.
    (re.compile(r"(\[\*\])+$"), ""),
)

_LENGTHS = {id(kind): kind.__len__ for kind in (list, dict, set, deque)}
_FEWEST_ITEMS = 4
_ITEMS_WEIGHED = 8
_PARTS_WEIGHED = 10_000


class LeakSource(NamedTuple):
    """One variable, or all garbage."""

    is_garbage: bool
    path: str | None


def for_storages(found: StorageSet) -> dict[LeakSource, StorageSet]:
    """Return the largest storages by holder.

    The others go with those of the same size, or else with the main holder.
    """
    by_size = defaultdict(list)
    for key, entry in found.items():
        by_size[entry.nbytes].append(key)
    # Every size has its turn before any has a second.
    ranked = sorted((turn, -nbytes, key) for nbytes, keys in by_size.items() for turn, key in enumerate(keys))
    revived = {key: references.revive(found[key].reference) for *_, key in ranked[:_MOST_STORAGES]}
    search = Search({}, {key: each for key, each in revived.items() if each is not None}, time.monotonic() + _SECONDS)
    sources = _sources(search)
    like = {found[key].nbytes: source for key, source in sources.items()}
    groups: dict[LeakSource, StorageSet] = defaultdict(dict)
    for key, entry in found.items() if like else ():
        groups[sources.get(key) or like.get(entry.nbytes) or like[max(like)]][key] = entry
    return groups


def for_graphs(numbers: range) -> dict[LeakSource, tuple[int, int]]:
    """Return, by holder, the bytes on the host and on a GPU of these graph nodes and of what they saved."""
    tensors = heap.instances(torch.Tensor)
    seen: set[Node] = set()
    saved: set[int | None] = set()
    sizes = {}
    for tensor in tensors:
        if nodes := autograd.nodes_made_in(numbers, tensor, seen):
            sizes[id(tensor)] = _size_of(nodes, saved)
    seen.clear()
    if not sizes:
        return {}
    totals: dict[LeakSource, tuple[int, int]] = {}
    for key, source in _sources(Search({key: key for key in sizes}, {}, time.monotonic() + _SECONDS)).items():
        host, gpu = totals.get(source, (0, 0))
        totals[source] = host + sizes[key][0], gpu + sizes[key][1]
    return totals


def for_object(thing: object) -> LeakSource:
    return _sources(Search({id(thing): 0}, {}, time.monotonic() + _SECONDS))[0]


def _size_of(nodes: list[Node], counted: set[int | None]) -> tuple[int, int]:
    host, gpu = len(nodes) * _NODE_BYTES, 0
    for found in (found for node in nodes for _, found in references.of_node(node)):
        if isinstance(found, torch.Tensor) and not isinstance(found, torch.nn.Parameter):
            base = found if found._base is None else found._base
            storage = None if isinstance(base, torch.nn.Parameter) else references.storage_of(found)
            if storage is not None and references.storage_id(storage) not in counted:
                counted.add(references.storage_id(storage))
                host, gpu = (host, gpu + storage.nbytes()) if found.is_cuda else (host + storage.nbytes(), gpu)
    return host, gpu


def _sources(search: Search) -> dict[int, LeakSource]:
    holders = search.run(limit=1)
    unknown = Holder(kind="native", path=IN_CPP if search.complete else _NOT_REACHED)
    firsts = {key: found[0] if found else unknown for key, found in holders.items()}
    paths = [holder.path for holder in firsts.values() if holder.kind == "garbage"]
    garbage = LeakSource(True, _generalize(paths[0]) if paths else None)
    return {
        key: garbage if holder.kind == "garbage" else LeakSource(False, _generalize(holder.path))
        for key, holder in firsts.items()
    }


def _generalize(path: str) -> str:
    for pattern, replacement in _GENERALIZATIONS:
        path = pattern.sub(replacement, path)
    return path


def _all_containers() -> dict[int, Any]:
    everything = gc.get_objects()
    # The collector does not track a dictionary of strings and bytes, but it tracks what refers to one.
    everything += gc.get_referents(*everything)
    found = list(compress(everything, map(_LENGTHS.__contains__, map(id, map(type, everything)))))
    return dict(zip(map(id, found), found, strict=True))


def container_lengths() -> dict[int, int]:
    """Return the lengths of Python's containers, by id. Searches the heap."""
    return {key: length for key, each in _all_containers().items() if (length := len(each)) >= _FEWEST_ITEMS}


def fastest_growing(earlier: dict[int, int]) -> tuple[Any, int]:
    """Return the container that has gained the most bytes since then, and about how many. Searches the heap."""
    grown = [
        (each, len(each) - earlier[key])
        for key, each in _all_containers().items()
        if len(each) > earlier.get(key, 2**63)
    ]
    gains = [(each, count * _item_bytes(each)) for each, count in grown if each is not earlier]
    return max(gains, key=lambda gain: gain[1], default=(None, 0))


def _item_bytes(container: Any) -> int:
    """Return the mean size of the newest items, with their parts."""
    items = container.values() if type(container) is dict else container
    queue = list(islice(items if type(container) is set else reversed(items), _ITEMS_WEIGHED))
    count, seen = len(queue), {}
    for part in islice(queue, _PARTS_WEIGHED):
        # Classes, modules and functions lead to the whole program.
        if id(part) not in seen and not callable(part) and type(part) is not type(sys):
            seen[id(part)] = sys.getsizeof(part, 0)
            queue += gc.get_referents(part)[:_PARTS_WEIGHED] if len(queue) < _PARTS_WEIGHED else ()
    return sum(seen.values()) // max(count, 1)
