"""One description for the different ways in which DeepSpeed divides a tensor among ranks."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class ShardedTensor:
    """A tensor that lies at `offset` in the concatenation of one equally long, flat part per rank."""

    read: Callable[[], torch.Tensor]  # This rank's elements of the tensor, and any padding after them.
    part_numel: int
    offset: int
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device | None  # None: the part is not in memory as it is, and reading it makes a copy.
    group: dist.ProcessGroup | None  # None: the only part is here.
    write: Callable[[torch.Tensor], object] | None = None  # Takes new values for this rank's elements, flat.

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    @property
    def ranks(self) -> int:
        return 1 if self.group is None else self.group.size()

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    def span(self, rank: int) -> range:
        """Return the elements of the flattened tensor that a rank holds."""
        start = rank * self.part_numel - self.offset
        return range(max(start, 0), max(min(start + self.part_numel, self.shape.numel()), 0))

    def own_elements(self) -> torch.Tensor:
        """Return this rank's elements, without padding."""
        return self.read()[: len(self.span(self.rank))]

    def is_cut_short(self) -> bool:
        return self.device is not None and len(self.own_elements()) < len(self.span(self.rank))

    def own_part_of(self, whole: torch.Tensor) -> torch.Tensor:
        """Return the elements of a whole tensor of this shape that correspond to this rank's."""
        span = self.span(self.rank)
        return whole.reshape(-1)[span.start : span.stop]
