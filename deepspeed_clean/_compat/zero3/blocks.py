"""`GatheredParameters` blocks that are open while an engine is destroyed."""

import gc
from collections.abc import Collection, Sequence
from types import MethodType

import torch
from deepspeed.runtime.zero import partition_parameters
from deepspeed.runtime.zero.partition_parameters import GatheredParameters
from torch import nn

from ... import heap
from . import partitions

_DEPTH: str | None = getattr(partition_parameters, "DS_Z3_GATHERED_PARAM_CONTEXT_DEPTH_ATTR", None)

# Older releases do not mark a parameter that is in a block, and each persistent one looks as if it were. So there
# nearly every ZeRO-3 teardown has to list the blocks, and a registry is worth keeping.
NEEDS_REGISTRY = _DEPTH is None
REGISTRY = heap.Registry(GatheredParameters)


def _may_be_in_a_block(param: torch.Tensor) -> bool:
    return vars(param).get(_DEPTH, 0) > 0 if _DEPTH else partitions.is_gathered(param)


def open_on(params: Sequence[torch.Tensor]) -> list[GatheredParameters]:
    """Return the open blocks that cover any of these ZeRO-3 parameters.

    They are listed only when one hints at a block.
    """
    hinted = {id(param) for param in params if _may_be_in_a_block(param)}
    if not hinted:
        return []
    found = [
        block
        for block in REGISTRY.all()
        if vars(block).get("enabled") and any(id(param) in hinted for param in vars(block).get("params", ()))
    ]
    if len(found) < 2:
        return found
    # A closed block that the user kept looks like an open one. A `with` statement gives itself away: it holds the
    # bound `__exit__`. Blocks entered by hand count only where no such statement covers their parameters.
    entered = {id(ref.__self__) for ref in gc.get_referrers(*found) if isinstance(ref, MethodType)}
    covered = {id(param) for block in found if id(block) in entered for param in block.params}
    return [block for block in found if id(block) in entered or covered.isdisjoint(map(id, block.params))]


def parameters_of(block: GatheredParameters) -> list[nn.Parameter]:
    return list(filter(partitions.is_partitioned, block.params)) if block.enabled else []


def modifiers(block: GatheredParameters) -> dict[int, int | None]:
    """Return the global rank whose edits count, or None in a read-only block, by the id of each parameter."""
    by_group = getattr(block, "src_rank_by_group", {})
    return {
        id(param): by_group.get(id(vars(param)["ds_process_group"]), block.src_rank) for param in parameters_of(block)
    }


def is_for_writing(block: GatheredParameters) -> bool:
    return bool(block.enabled) and block.src_rank is not None


def give_up_writing(block: GatheredParameters) -> None:
    """Make the block's exit drop its edits, and start no collective."""
    block.src_rank, block._param_versions = None, None


def withdraw(block: GatheredParameters, ids: Collection[int]) -> None:
    """Take parameters out of a block, so that its exit leaves them alone."""
    if _DEPTH:
        for param in block.params:
            if id(param) in ids:
                vars(param).pop(_DEPTH, None)
    if getattr(block, "_param_versions", None):
        block._param_versions = [entry for entry in block._param_versions if id(entry[0]) not in ids]
    remaining = [param for param in block.params if id(param) not in ids]
    block.enabled, block.params = bool(remaining), remaining
