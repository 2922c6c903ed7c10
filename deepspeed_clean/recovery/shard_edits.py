"""Edits of ZeRO-3 weights inside a block. One stays after a failure only if every rank has made it.

Each rank keeps only its part of an edit, so no rank could complete one that another has missed.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping

import torch

from .._compat import HOST, partitions
from ..distributed import hosts
from ..distributed.streams import Synchronization
from ..shards import edits, zero3


class ShardEdits:
    def __init__(self) -> None:
        self._watched: set[int] = set()
        self._operations = Counter[torch.Tensor]()
        self._earlier: dict[torch.Tensor, torch.Tensor] = {}
        self._pending: dict[torch.Tensor, torch.Tensor] = {}

    def watch(self, params: list[torch.Tensor]) -> None:
        """Count the edits of these parameters from now on. Earlier ones stay in any case."""
        edits.write_back(params)
        self._watched = set(map(id, params))

    def settle(self) -> None:
        """Note that every rank has made the same edits, so that none will be taken back."""
        self._watched.clear()
        self._operations.clear()
        self._earlier.clear()

    def overwrite(
        self, original: Callable[[torch.Tensor, torch.Tensor], None], param: torch.Tensor, whole: torch.Tensor
    ) -> None:
        """Copy a shard before its first edit."""
        if id(param) in self._watched and param not in self._earlier and hosts.world_size() > 1:
            self._earlier[param] = zero3.shard_of(param).own_elements().to(HOST, copy=True)
        self._count(param)
        original(param, whole)

    def rescue(self, params: Iterable[torch.Tensor]) -> None:
        """Hold on to the edited ones among gathered copies that are about to be dropped."""
        for param in filter(edits.is_pending, params):
            self._pending[param] = param.detach()
            self._count(param)

    def _count(self, param: torch.Tensor) -> None:
        if id(param) in self._watched:
            self._operations[param] += edits.operations_on(param) or 1

    def counts(self) -> dict[str, int]:
        return {_name_of(param): count for param, count in self._operations.items()}

    @property
    def has_any(self) -> bool:
        return bool(self._operations or self._pending)

    def finish(self, uneven: Collection[str], timeout: float) -> None:
        """Take the edits of the `uneven` parameters back, and write the others, unless the GPU is stuck."""
        if self.has_any and Synchronization().ends_within(timeout):
            for param, values in self._pending.items():
                if _name_of(param) not in uneven:
                    zero3.overwrite(param, values)
            for param, values in self._earlier.items():
                if _name_of(param) in uneven:
                    partitions.write_shard(param, values)
        self._pending.clear()
        self.settle()


def uneven_among(counts_by_rank: Collection[Mapping[str, int]]) -> list[str]:
    """Return the parameters that some ranks have edited more often than others."""
    names = {name for counts in counts_by_rank for name in counts}
    return sorted(name for name in names if len({counts.get(name) for counts in counts_by_rank}) > 1)


def _name_of(param: torch.Tensor) -> str:
    return str(partitions.number_of(param))
