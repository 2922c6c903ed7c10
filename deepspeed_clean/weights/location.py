"""Where a parameter's values are now.

A parameter that has left its engine and is not yet in its final place has a mark, with its master weights if those
were asked for. So after any failure the model alone is enough to finish the job.
"""

from collections.abc import Iterable
from enum import Enum, auto

import torch
from torch import nn

from .._compat import nvme, parameters, partitions
from . import zero3
from .sharded import ShardedTensor

_MARK = "_deepspeed_clean_pending"


class Location(Enum):
    WHOLE = auto()  # In a storage of its own.
    FLAT_BUFFER = auto()  # Whole, as a view of a buffer that an optimizer made.
    SHARD = auto()
    NVME = auto()  # In a shard that ZeRO-3 keeps in a file.
    MASTER = auto()  # In master weights that were taken from the optimizer, to replace the 16-bit values.


def of(param: torch.Tensor) -> Location:
    if master_of(param):
        return Location.MASTER
    if partitions.is_partitioned(param):
        return Location.NVME if nvme.is_on_disk(param) else Location.SHARD
    return Location.FLAT_BUFFER if is_marked(param) or parameters.views_a_flat_buffer(param) else Location.WHOLE


def sources_of(params: Iterable[nn.Parameter]) -> dict[nn.Parameter, ShardedTensor]:
    """What to gather for each parameter that does not have its values whole."""
    divided = (param for param in params if of(param) not in (Location.WHOLE, Location.FLAT_BUFFER))
    return {param: master_of(param) or zero3.shard_of(param) for param in divided}


def mark(param: torch.Tensor, master: ShardedTensor | None = None) -> None:
    vars(param)[_MARK] = master


def is_marked(param: torch.Tensor) -> bool:
    return _MARK in vars(param)


def master_of(param: torch.Tensor) -> ShardedTensor | None:
    return vars(param).get(_MARK)


def unmark(param: torch.Tensor) -> None:
    vars(param).pop(_MARK, None)
