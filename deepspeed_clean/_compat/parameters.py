"""The attributes that DeepSpeed puts on parameters, and their removal."""

from collections.abc import Collection, Iterable
from typing import Any

import torch

from . import closures, partitions, pytorch

_FLAT_OPTIMIZER = (
    "_hp_mapping",
    "_hp_grad",
    "_dp_group",
    "_index_in_param_group",
    "_zero_optimizer",
    "get_full_hp_param",
    "get_full_hp_grad",
    "set_full_hp_param",
    "set_full_hp_grad",
    "load_hp_checkpoint_state",
    "param_idx_in_group",
    "grad_accum",
)
_ZERO3_ENGINE = ("_z3_optimizer", "ds_z3_leaf_module", "_ds_z3_eager_fallback_owner")

# `ds_tensor` comes first: without it a parameter counts as whole, however far the removal gets.
_SHARD = (
    "ds_tensor",
    "ds_id",
    "ds_status",
    "ds_shape",
    "ds_numel",
    "ds_numel_aligned",
    "ds_param_type",
    "ds_persist",
    "ds_active_sub_modules",
    "ds_process_group",
    "ds_enable_sanity_checks",
    "ds_secondary_tensor",
    "ds_secondary_tensor_group_size",
    "ds_secondary_tensor_num_of_groups",
    "ds_zero_param_process_group",
    "ds_zero_partition_rank",
    "ds_zero_partition_world_size",
    "ds_zero_partition_process_group",
    "ds_summary",
    "_ds_zero_init_dtype",
    "_ds_z3_gathered_param_context_depth",
    "is_external_param",
    "nvme_swapper",
)
# Names that a user might choose too, so they go only when they hold a function of DeepSpeed's.
_SHARD_FUNCTIONS = (
    "all_gather",
    "all_gather_coalesced",
    "partition",
    "partition_gradients",
    "partition_numel",
    "reduce_gradients_at_owner",
    "aligned_size",
    "padding_size",
    "convert_to_zero_parameters",
    "item",
)


def views_a_flat_buffer(param: torch.Tensor) -> bool:
    return "_hp_mapping" in vars(param)


def _drop(param: torch.Tensor, names: Iterable[str]) -> None:
    state = vars(param)
    for name in filter(state.__contains__, names):
        del state[name]


def strip_flat_optimizer(param: torch.Tensor) -> None:
    _drop(param, _FLAT_OPTIMIZER)


def strip_engine(param: Any, optional: Collection[str]) -> None:
    """Remove an engine's attributes. A ZeRO-3 parameter is left as `zero.Init` makes it."""
    _drop(param, (*_FLAT_OPTIMIZER, *_ZERO3_ENGINE, *optional))
    pytorch.forget_empty_gradient_hooks(param)
    if partitions.is_partitioned(param):
        vars(param).update(ds_persist=False, is_external_param=False, ds_secondary_tensor=None)
    elif "ds_param_type" in vars(param):  # Partitioning it failed half way.
        strip_shard(param)


def strip_shard(param: torch.Tensor) -> None:
    """Remove ZeRO-3's attributes, and with them the shard."""
    _drop(param, _SHARD)
    state = vars(param)
    # `all_gather_coalesced` refers to itself. Through the cells that these functions share, that cycle would keep
    # the parameter and the `zero.Init` object alive until the next collection.
    if closures.is_deepspeeds(state.get("all_gather")):
        for cell, _ in closures.cells(state["all_gather"], 0):
            del cell.cell_contents
    _drop(
        param, [name for name in filter(state.__contains__, _SHARD_FUNCTIONS) if closures.is_deepspeeds(state[name])]
    )
    pytorch.shrink_attributes(param)
