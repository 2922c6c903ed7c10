"""What a target held before its teardown, and what became of it."""

import gc
import time

from .._compat import nvme, partitions
from ..diagnose import survivors
from ..memory.inventory import Entry, Inventory, storage_sizes
from ..reports import Survivor
from . import placement
from .target import Target

# Scalars such as a gradient norm that the user kept are not worth a line in the report, let alone a collection.
_SMALLEST_SURVIVOR = 1024


class Accounting:
    """Unlike `memory_report`, it takes only the target's own storages, and spends no time on naming parameters."""

    def __init__(self, target: Target) -> None:
        self.inventory = inventory = Inventory()
        self.survivors: list[Survivor] = []
        self._target, self._seconds = target, float(survivors.SECONDS)
        for tensor in placement.kept(target):
            inventory.add("the weights' old storage", tensor, "weights")
        for param in target.partitioned:
            inventory.add("a gathered parameter", param, "gathered_parameters")
        for param in target.params:
            if param.grad is not None:
                inventory.add("a gradient", param.grad, "gradients")
        inventory.add_parts(target.parts)
        for param in target.partitioned:
            inventory.add_helper("the NVMe swapper", nvme.swapper_of(param), "offload_buffers")

    def collect_survivors(self) -> None:
        """A collection costs more than all the rest, so it runs only when there is something for it to free."""
        if self._alive():
            started = time.monotonic()
            gc.collect()
            self._seconds = max(survivors.SECONDS - (time.monotonic() - started), survivors.SECONDS / 2)

    def explain_survivors(self, *, after_failure: bool) -> None:
        """After a failed step much survives, and the caller is better served by a quick error than by a search."""
        self.survivors = survivors.explain(self._alive(), 0 if after_failure else self._seconds)

    def kept_and_freed(self) -> tuple[int, int]:
        """The bytes of the weights, and how many fewer the engine and model hold than before."""
        entries, kept = self.inventory.entries, storage_sizes(placement.kept(self._target))
        gone = sum(entry.nbytes for entry in entries.values() if entry.reference.expired())
        new = sum(nbytes for key, nbytes in kept.items() if key not in entries)
        return sum(kept.values()), max(gone - new, 0)

    def freed_pinned(self) -> int:
        entries = self.inventory.entries.values()
        return sum(entry.nbytes for entry in entries if entry.place == "pinned" and entry.reference.expired())

    def _alive(self) -> list[Entry]:
        large = [entry for entry in self.inventory.entries.values() if entry.nbytes >= _SMALLEST_SURVIVOR]
        if all(entry.reference.expired() for entry in large):
            return []
        shared = self._target.shared_params
        alive = self.inventory.alive([*placement.kept(self._target), *shared, *map(partitions.stored, shared)])
        return [entry for entry in alive if entry.nbytes >= _SMALLEST_SURVIVOR]
