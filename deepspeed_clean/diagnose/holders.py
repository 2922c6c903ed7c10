"""`find_holders()`, and the survivors of a teardown: the shortest chains of references that keep something alive."""

import time
import weakref
from datetime import timedelta
from typing import Any

import torch
from torch import nn

from .._compat import references
from ..distributed import seconds_in
from ..engine.inventory import Entry
from ..errors import OptionError
from ..memory import allocator, native
from ..reports import Holder, HoldersReport, Survivor, format_bytes
from . import introspection
from .search import IN_CPP, Search

SECONDS_FOR_SURVIVORS = 3


def find_holders(thing: Any, *, limit: int = 5, timeout: float | timedelta = 10) -> HoldersReport:
    """Say what keeps a tensor's storage, a module or an engine alive. It runs none of their code.

    Args:
        thing: A tensor, a module or an engine, or a `weakref.ref` to one. Your own variable is a holder too, so use
            the weak reference to ask about something that you have let go of.
        limit: How many chains to give at most. Each ends in a different reference.
        timeout: After this many seconds it gives what it has found.
    """
    started, seconds = time.monotonic(), seconds_in(timeout)
    if type(limit) is not int or limit < 1:
        raise OptionError(f"limit must be a positive whole number, not {limit!r}.")
    is_weak = type(thing) is weakref.ref
    if is_weak and (thing := thing()) is None:
        return HoldersReport(subject="an object that has been freed", seconds=time.monotonic() - started)
    if not issubclass(type(thing), (torch.Tensor, nn.Module)):
        given = introspection.class_name(thing)
        raise OptionError(f"Expected a tensor, a module, an engine or a weakref.ref to one of these, not {given}.")

    subject = introspection.class_name(thing)
    storage = references.storage_of(thing) if issubclass(type(thing), torch.Tensor) else None
    if storage is not None and storage.nbytes():
        subject = f"the storage of a {subject} ({format_bytes(storage.nbytes())} on {storage.device})"
        search = Search({}, {0: storage}, started + seconds)
    else:  # Such as a parameter that ZeRO-3 has emptied.
        search = Search({id(thing): 0}, {}, started + seconds)
    holders = search.run(limit, argument=thing)[0]
    if is_weak and not holders and search.complete:
        holders = [Holder(kind="native", path=IN_CPP)]
    return HoldersReport(
        subject=subject, holders=tuple(holders), complete=search.complete, seconds=time.monotonic() - started
    )


def explain_survivors(entries: list[Entry], seconds: float) -> list[Survivor]:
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
    """Return, by entry, the unused bytes in its segment that emptying the cache cannot return. It compiles nothing."""
    if not torch.cuda.is_initialized() or torch.cuda.get_allocator_backend() != "native":
        return {}
    addresses = [entry.address for entry in entries]
    summaries, matches = allocator.read(native.helper(build=False), torch.cuda.current_device(), addresses)
    found = {index: summaries[segment] for index, segment, _ in matches}
    return {index: each.size - each.allocated - each.releasable for index, each in found.items()}
