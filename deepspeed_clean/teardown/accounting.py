"""What a target holds before its teardown, how much more that needs, and what becomes of it."""

import gc
import time
from collections import Counter
from collections.abc import Iterable

import torch
from torch import nn

from .._compat import HOST, accelerator, partitions
from ..diagnose import holders
from ..engine.inventory import Entry, Inventory, storage_sizes
from ..memory import caches, parked
from ..reports import Placement, Survivor
from ..shards.gather import Sources
from .target import Target

# Scalars such as a gradient norm that the user kept are not worth a line in the report, let alone a collection.
_SMALLEST_SURVIVOR = 1024


Sizes = Counter[torch.device]


class Accounting:
    def __init__(self, target: Target) -> None:
        self._entries = Inventory(target.modules, [facts.engine for facts in target.engines]).entries
        self.survivors: list[Survivor] = []
        self._target, self._seconds = target, float(holders.SECONDS_FOR_SURVIVORS)

    def freed_first(self, sources: Sources) -> Sizes:
        """Return what the teardown frees before it places the weights."""
        in_memory = (source.read() for source in sources.values() if source.device is not None)
        sizes = Sizes()
        for entry in self._besides([*self._target.weights(), *in_memory]):
            if entry.place == "device":
                sizes[accelerator.device()] += entry.nbytes
            elif entry.place == "pinned":
                sizes[HOST] += 0 if caches.keeps_pinned_memory() else entry.nbytes
            elif entry.role == "optimizer_state":  # Other buffers may never have been touched, and so free nothing.
                sizes[HOST] += entry.nbytes
        return sizes

    def collect_survivors(self) -> None:
        """Collect garbage, but only when there is something to free: a collection costs more than all the rest."""
        if self._alive():
            started = time.monotonic()
            gc.collect()
            self._seconds = max(
                holders.SECONDS_FOR_SURVIVORS - (time.monotonic() - started), holders.SECONDS_FOR_SURVIVORS / 2
            )

    def explain_survivors(self, *, after_failure: bool) -> None:
        """Find who holds each survivor.

        After a failed step much survives, and the caller is better served by a quick error than by a search.
        """
        self.survivors = holders.explain_survivors(self._alive(), 0 if after_failure else self._seconds)

    def kept_and_freed(self) -> tuple[int, int]:
        """Return the bytes of the weights, and how many fewer the engine and model hold than before."""
        entries, kept = self._entries, storage_sizes(self._target.weights())
        gone = sum(entry.nbytes for entry in entries.values() if entry.reference.expired())
        new = sum(nbytes for key, nbytes in kept.items() if key not in entries)
        return sum(kept.values()), max(gone - new, 0)

    def freed_pinned(self) -> int:
        entries = self._entries.values()
        return sum(entry.nbytes for entry in entries if entry.place == "pinned" and entry.reference.expired())

    def _besides(self, kept: Iterable[torch.Tensor], smallest: int = 0) -> list[Entry]:
        """Return what still exists, largest first, leaving out these tensors and whatever others use."""
        left = {key: e for key, e in self._entries.items() if e.nbytes >= smallest and not e.reference.expired()}
        keys = left.keys() - storage_sizes(kept) if left else set()
        if keys:
            shared = self._target.shared_params
            keys -= storage_sizes([*shared, *map(partitions.stored, shared)]).keys()
            keys -= Inventory(self._target.shared_modules, self._target.others).entries.keys()
        return sorted((entry for key, entry in left.items() if key in keys), key=lambda entry: -entry.nbytes)

    def _alive(self) -> list[Entry]:
        return self._besides(self._target.weights(), _SMALLEST_SURVIVOR)


def for_whole_weights(
    target: Target, tensors: Iterable[torch.Tensor], sources: Sources, destination: torch.device, master: bool
) -> Sizes:
    """Return the size of the tensors that are not yet whole, of the right dtype and at the destination."""
    needed = Sizes()
    for tensor in tensors:
        source = sources.get(tensor) if isinstance(tensor, nn.Parameter) else None
        now = source or tensor
        itemsize = 4 if master and target.can_widen(tensor) else now.dtype.itemsize
        is_away = now.device != destination or parked.is_parked(partitions.stored(tensor))
        if (source and source.ranks > 1) or is_away or now.dtype.itemsize != itemsize:
            needed[destination] += now.shape.numel() * itemsize
    return needed


def sizes_needed(
    target: Target, sources: Sources, placement: Placement, destination: torch.device | None, master: bool
) -> Sizes:
    sizes = Sizes()
    if destination is not None:
        sizes = for_whole_weights(target, [*target.params, *target.buffers], sources, destination, master)
    elif placement == "sharded" and master:
        sizes = _for_wider_shards(target, sources)
    if master:  # Masters on NVMe are read before their files go.
        sizes[HOST] += sum(4 * source.part_numel for source in sources.values() if source.device is None)
    return sizes


def _for_wider_shards(target: Target, sources: Sources) -> Sizes:
    """Return what `master=True` adds to a model that stays sharded. A master in memory serves as the shard."""
    sizes = Sizes()
    for tensor in filter(target.can_widen, (*target.params, *target.buffers)):
        source = sources.get(tensor) if isinstance(tensor, nn.Parameter) else None
        if source is None:
            sizes[tensor.device] += 4 * tensor.numel()
        elif source.dtype != torch.float32:
            sizes[source.device or HOST] += 4 * source.part_numel
    return sizes
