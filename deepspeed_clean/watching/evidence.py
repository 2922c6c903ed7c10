"""What the heap looked like at a few equally spaced steps, and what follows from that.

Each test is true for as long as the moments so far do not rule it out, so that a look can end early.
"""

from dataclasses import dataclass, field
from itertools import pairwise

import torch

from . import stock
from .sampling import Sample
from .stock import Stock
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
class Moment:
    stock: Stock
    before: Sample  # Around the taking of stock, which needs memory too.
    after: Sample
    window: Window  # The interval that ends here.
    node: int  # The number of the next autograd node.
    shapes: int
    records: int
    mapped: int
    cached: int  # The machine's page cache.
    aged: Stock = field(default_factory=dict)  # What the moment before had too.
    left: Stock = field(default_factory=dict)  # Of those, what was new then.
    has_old_graphs: bool = False  # From the interval before the one that ends here.


@dataclass
class Evidence:
    interval: int
    moments: list[Moment] = field(default_factory=list)

    def add(self, moment: Moment, tensors: list[torch.Tensor]) -> None:
        if self.moments:
            moment.aged = stock.alive(self.moments[-1].stock)
        if len(self.moments) > 1:
            moment.left = stock.without(moment.aged, self.moments[-2].stock)
            moment.has_old_graphs = stock.has_nodes(range(self.moments[-2].node, self.moments[-1].node), tensors)
        self.moments.append(moment)

    @property
    def is_complete(self) -> bool:
        return len(self.moments) > INTERVALS

    def rules_out_growth(self) -> bool:
        grows = any(self.unexplained(counter) or self.growing_tensors(counter) for counter in LEAST)
        return not (grows or self.keeps_tensors() or self.keeps_graphs())

    def keeps_tensors(self) -> bool:
        """Whether each interval leaves storages behind, and not just in place of older ones as a queue does."""
        least = _TENSORS_PER_STEP * self.interval
        return stock.size(self.young(1)) >= least and all(
            len(later.aged) > len(earlier.aged)
            and stock.size(later.aged) - stock.size(earlier.aged) >= max(least, stock.size(later.left) / 2)
            for earlier, later in pairwise(self.moments[1:])
        )

    def keeps_graphs(self) -> bool:
        return all(moment.has_old_graphs for moment in self.moments[2:])

    def young(self, index: int) -> Stock:
        return stock.without(self.moments[index].stock, self.moments[index].aged)

    def growing_tensors(self, counter: str) -> float:
        """Bytes per step by which the tensors that each interval replaces grow, though the batches do not."""
        if counter not in ("allocated", "heap") or self._has_larger_batches():
            return 0
        sizes = [_tensor_bytes(self.young(index), counter) for index in range(1, len(self.moments))]
        return self._rate(counter, [later - earlier for earlier, later in pairwise(sizes)] or sizes)

    def unexplained(self, counter: str) -> float:
        """Bytes per step by which the counter grows beyond the tensors in sight, or 0."""
        if counter in ("allocated", "anonymous") and self._has_larger_batches():
            return 0
        gains = []
        for earlier, later in pairwise(self.moments):
            gain = getattr(later.before, counter) - getattr(earlier.after, counter)
            if counter == "files":  # A file that is overwritten, or that pushes another out, adds nothing.
                gain = min(gain, max(later.cached - earlier.cached, later.mapped - earlier.mapped))
            else:
                gain -= _tensor_bytes(later.stock, counter) - _tensor_bytes(earlier.stock, counter)
            gains.append(gain)
        return self._rate(counter, gains)

    def follows_new_shapes(self, per_step: float) -> bool:
        """Whether growth of the heap at this rate may be a cache of plans, with one for each shape of batch."""
        new_shapes = self.moments[-1].shapes - self.moments[0].shapes
        return per_step * self.interval * INTERVALS <= _PER_NEW_SHAPE * new_shapes

    def growth(self, counter: str) -> int:
        return int(getattr(self.moments[-1].before, counter) - getattr(self.moments[0].after, counter))

    def _has_larger_batches(self) -> bool:
        return self.moments[-1].records > self.moments[0].records

    def _rate(self, counter: str, gains: list[int]) -> float:
        per_step, per_interval = LEAST[counter]
        if min(gains) < max(per_step * self.interval, per_interval, max(gains) / 4):
            return 0
        first, last = self.moments[1].window, self.moments[-1].window
        if self.is_complete and getattr(last.low, counter) - getattr(first.high, counter) < per_interval / 2:
            return 0  # No more than the steps differ by themselves.
        return sum(gains) / len(gains) / self.interval


def _tensor_bytes(found: Stock, counter: str) -> int:
    return stock.size(found, "device" if counter == "allocated" else "host")
