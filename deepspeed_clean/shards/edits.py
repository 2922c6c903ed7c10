"""Edits of a ZeRO-3 parameter's gathered copy, which DeepSpeed drops with that copy.

Comparing the copy with the shard would not say which is newer, so PyTorch's version counters are the evidence.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from .._compat import partitions, pytorch
from . import zero3


@dataclass
class Tracker:
    version: int
    counter: torch.Tensor | None = None  # It is empty, and shares its version with each `data` that a user has got.
    was_assigned: bool = False
    open_blocks: int = 0  # Inside `GatheredParameters` it is the block that decides whether an edit stays.

    def lend(self, values: torch.Tensor) -> torch.Tensor:
        """Return the parameter's `data` so that changing it is noticed. A backward pass still does not notice."""
        if values.is_inference():
            return values
        if self.counter is None:
            self.counter = values.data
        self.counter.data = values
        lent = self.counter.detach()
        self.counter.data = values.new_empty(0)
        return lent

    def latest(self, param: torch.Tensor) -> int:
        return pytorch.version_of(param) + (0 if self.counter is None else pytorch.version_of(self.counter))


def track(params: Iterable[torch.Tensor]) -> None:
    for param in filter(partitions.is_partitioned, params):
        vars(param).setdefault(partitions.EDITS, Tracker(pytorch.version_of(param)))


def tracker_of(param: object) -> Tracker | None:
    return vars(param).get(partitions.EDITS)


def forget(params: Iterable[torch.Tensor]) -> None:
    """Note that the shards have all that they are meant to have."""
    for param in params:
        if (tracker := tracker_of(param)) is not None:
            tracker.version, tracker.was_assigned = tracker.latest(param), False


def operations_on(param: torch.Tensor) -> int:
    """Return how many operations have changed the parameter since its shard last got its values."""
    tracker = tracker_of(param)
    return tracker.latest(param) - tracker.version + tracker.was_assigned if tracker and not tracker.open_blocks else 0


def _can_be_written(param: torch.Tensor) -> bool:
    is_whole = partitions.is_gathered(param) and partitions.has_its_shape(param)
    return is_whole and not (partitions.is_gathered_inexactly(param) or partitions.is_transposed(param))


def is_pending(param: torch.Tensor) -> bool:
    """Return whether the parameter's gathered copy has an edit that its shard is yet to get."""
    return bool(operations_on(param)) and _can_be_written(param)


def write_back(params: Iterable[torch.Tensor]) -> None:
    """Copy the edited ones among these parameters to their shards."""
    for param in filter(operations_on, params):
        if _can_be_written(param):
            zero3.overwrite(param, param.data)
        forget([param])
