"""Parameters whose teardown is pending.

A parameter that has left its engine and is not yet in its final place has a mark, with its master weights if those
were asked for. So after any failure the model alone is enough to finish the job.
"""

from collections.abc import Iterable

import torch
from torch import nn

from .._compat import partitions
from . import zero3
from .sharded import ShardedTensor

_MARK = "_deepspeed_clean_pending"


def sources_of(params: Iterable[nn.Parameter]) -> dict[nn.Parameter, ShardedTensor]:
    """Return what to gather for each parameter that does not have its values whole."""
    divided = (param for param in params if master_of(param) or partitions.is_partitioned(param))
    return {param: master_of(param) or zero3.shard_of(param) for param in divided}


def mark(param: torch.Tensor, master: ShardedTensor | None = None) -> None:
    vars(param)[_MARK] = master


def is_marked(param: torch.Tensor) -> bool:
    return _MARK in vars(param)


def master_of(param: torch.Tensor) -> ShardedTensor | None:
    return vars(param).get(_MARK)


def unmark(param: torch.Tensor) -> None:
    vars(param).pop(_MARK, None)
