"""For the teardown report: who holds each storage that outlived its engine, and what it strands."""

import time

import torch

from .._compat import references
from ..memory import allocator, native
from ..memory.inventory import Entry
from ..reports import Survivor
from .search import IN_CPP, Search

SECONDS = 3


def explain(entries: list[Entry], seconds: float) -> list[Survivor]:
    if not entries:
        return []
    revived = {index: references.revive(entry.reference) for index, entry in enumerate(entries)}
    storages = {index: storage for index, storage in revived.items() if storage is not None}
    search = Search({}, storages, time.monotonic() + seconds)
    holders, stranded = search.run(limit=1), _stranded(entries)
    return [
        Survivor(
            name=entry.name,
            role=entry.role,
            place=entry.place,
            nbytes=entry.nbytes,
            holder=next(map(str, holders[index]), IN_CPP if search.complete else None),
            stranded=stranded.get(index, 0),
        )
        for index, entry in enumerate(entries)
        if index in storages
    ]


def _stranded(entries: list[Entry]) -> dict[int, int]:
    """By entry, the unused bytes in its segment that emptying the cache cannot return. Nothing is compiled for it."""
    if not torch.cuda.is_initialized() or torch.cuda.get_allocator_backend() != "native":
        return {}
    addresses = [entry.address for entry in entries]
    summaries, matches = allocator.read(native.helper(build=False), torch.cuda.current_device(), addresses)
    found = {index: summaries[segment] for index, segment, _ in matches}
    return {index: each.size - each.allocated - each.releasable for index, each in found.items()}
