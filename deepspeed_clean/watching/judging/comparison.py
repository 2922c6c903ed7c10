"""What the heap looked like at a few equally spaced steps, and what follows from that.

Each test is true for as long as the snapshots so far do not rule it out, so that an investigation can end early.
"""

from dataclasses import dataclass, field
from itertools import pairwise

import torch

from ..evidence import storages
from ..evidence.sampling import Sample
from ..evidence.storages import StorageSet
from .trend import Window

KIB, MIB = 2**10, 2**20
INTERVALS = 3
_TENSORS_PER_STEP = KIB  # Less is a list of scalars.
# Growth with no object to point at must reach these, per step and in each interval. PyTorch's flight recorder takes
# about 2 MiB before it is full, and resident memory moves by much more as malloc's pages come and go.
LEAST = {
    "allocated": (64 * KIB, MIB),
    "heap": (64 * KIB, MIB),
    "anonymous": (256 * KIB, 4 * MIB),
    "files": (256 * KIB, 2 * MIB),
}
_PER_NEW_SHAPE = 8 * MIB  # cuDNN and oneDNN keep a plan on the heap for each shape.


@dataclass
class HeapSnapshot:
    storages: StorageSet
    before: Sample  # Around the search of the heap, which needs memory too.
    after: Sample
    window: Window  # The interval that ends here.
    node: int  # The number of the next autograd node.
    shapes: int
    records: int
    mapped: int
    cached: int  # The machine's page cache.
    aged: StorageSet = field(default_factory=dict)  # What the snapshot before had too.
    left: StorageSet = field(default_factory=dict)  # Of those, what was new then.
    has_old_graphs: bool = False  # From the interval before the one that ends here.


@dataclass
class Comparison:
    interval: int
    snapshots: list[HeapSnapshot] = field(default_factory=list)

    def add(self, snapshot: HeapSnapshot, tensors: list[torch.Tensor]) -> None:
        if self.snapshots:
            snapshot.aged = storages.alive(self.snapshots[-1].storages)
        if len(self.snapshots) > 1:
            snapshot.left = storages.without(snapshot.aged, self.snapshots[-2].storages)
            snapshot.has_old_graphs = storages.has_nodes(
                range(self.snapshots[-2].node, self.snapshots[-1].node), tensors
            )
        self.snapshots.append(snapshot)

    @property
    def is_complete(self) -> bool:
        return len(self.snapshots) > INTERVALS

    def rules_out_growth(self) -> bool:
        grows = any(self.unexplained(counter) or self.growing_tensors(counter) for counter in LEAST)
        return not (grows or self.keeps_tensors() or self.keeps_graphs())

    def keeps_tensors(self) -> bool:
        """Return whether each interval leaves storages behind, and not just in place of older ones as a queue does."""
        least = _TENSORS_PER_STEP * self.interval
        return storages.size(self.young(1)) >= least and all(
            len(later.aged) > len(earlier.aged)
            and storages.size(later.aged) - storages.size(earlier.aged) >= max(least, storages.size(later.left) / 2)
            for earlier, later in pairwise(self.snapshots[1:])
        )

    def keeps_graphs(self) -> bool:
        return all(snapshot.has_old_graphs for snapshot in self.snapshots[2:])

    def young(self, index: int) -> StorageSet:
        return storages.without(self.snapshots[index].storages, self.snapshots[index].aged)

    def growing_tensors(self, counter: str) -> float:
        """Return the bytes per step by which replaced tensors grow, though the batches do not."""
        if counter not in ("allocated", "heap") or self._has_larger_batches():
            return 0
        sizes = [_tensor_bytes(self.young(index), counter) for index in range(1, len(self.snapshots))]
        return self._rate(counter, [later - earlier for earlier, later in pairwise(sizes)] or sizes)

    def unexplained(self, counter: str) -> float:
        """Return the bytes per step by which the counter grows beyond the tensors in sight, or 0."""
        if counter in ("allocated", "anonymous") and self._has_larger_batches():
            return 0
        gains = []
        for earlier, later in pairwise(self.snapshots):
            gain = getattr(later.before, counter) - getattr(earlier.after, counter)
            if counter == "files":  # A file that is overwritten, or that pushes another out, adds nothing.
                gain = min(gain, max(later.cached - earlier.cached, later.mapped - earlier.mapped))
            else:
                gain -= _tensor_bytes(later.storages, counter) - _tensor_bytes(earlier.storages, counter)
            gains.append(gain)
        return self._rate(counter, gains)

    def follows_new_shapes(self, per_step: float) -> bool:
        """Return whether growth of the heap at this rate may be a cache of plans, with one for each shape of batch."""
        new_shapes = self.snapshots[-1].shapes - self.snapshots[0].shapes
        return per_step * self.interval * INTERVALS <= _PER_NEW_SHAPE * new_shapes

    def growth(self, counter: str) -> int:
        return int(getattr(self.snapshots[-1].before, counter) - getattr(self.snapshots[0].after, counter))

    def _has_larger_batches(self) -> bool:
        return self.snapshots[-1].records > self.snapshots[0].records

    def _rate(self, counter: str, gains: list[int]) -> float:
        per_step, per_interval = LEAST[counter]
        if min(gains) < max(per_step * self.interval, per_interval, max(gains) / 4):
            return 0
        first, last = self.snapshots[1].window, self.snapshots[-1].window
        if self.is_complete and getattr(last.low, counter) - getattr(first.high, counter) < per_interval / 2:
            return 0  # No more than the steps differ by themselves.
        return sum(gains) / len(gains) / self.interval


def _tensor_bytes(found: StorageSet, counter: str) -> int:
    return storages.size(found, "device" if counter == "allocated" else "host")
