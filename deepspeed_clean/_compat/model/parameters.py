"""The attributes that DeepSpeed puts on parameters, and their removal."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamType

from .. import closures, pytorch
from ..zero3 import partitions

_USERS = "_deepspeed_clean_user_attributes"

_FLAT_OPTIMIZER = (
    "__getstate__",  # From patches/.
    "_hp_mapping",
    "_hp_grad",
    "_dp_group",
    "_index_in_param_group",
    "_zero_optimizer",
    "get_full_hp_grad",
    "set_full_hp_param",
    "set_full_hp_grad",
    "load_hp_checkpoint_state",
    "get_full_hp_param",  # Last, because it shows that the others are DeepSpeed's.
)
_ZERO12 = ("param_idx_in_group", "grad_accum")
FLAT_OPTIMIZER_NAMES = (*_FLAT_OPTIMIZER, *_ZERO12)
_ZERO3_ENGINE = (
    "_z3_optimizer",
    "ds_z3_leaf_module",
    "_ds_z3_eager_fallback_owner",
    partitions.COPIES,
    partitions.EDITS,
)

# ZeRO-3 sets this first, and it is removed last.
_ZERO3_SIGN = "ds_param_type"
# `ds_tensor` comes first: without it a parameter counts as whole, however far the removal gets.
_SHARD = (
    "ds_tensor",
    "ds_id",
    "ds_status",
    "ds_shape",
    "ds_numel",
    "ds_numel_aligned",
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


ZENFLOW_NAMES = (
    "selected_indices",
    "partition_selected_indices",
    "selected_shape",
    "selected_grad",
    "temp_selected_param",
    "exp_avg",
    "exp_avg_sq",
    "exp_avg_cpu_data",
    "exp_avg_sq_cpu_data",
    "avg_critic_sum",
    "non_critic_sum",
    "complete_column_offset",
    "complete_numel",
    "group_id",
)
TENSOR_PARALLEL_NAMES = (
    "gather_params",
    "_tp_partition",
    "tensor_model_parallel",
    "ds_is_replaced_module",
    "ds_autotp_universal_checkpoint_meta",
)
# Not Muon's: `deepspeed.initialize` sets those before it builds the engine, so they would look like the user's.
_OPTIONAL = (*ZENFLOW_NAMES, *TENSOR_PARALLEL_NAMES, "comm_dtype", "param_id")


def views_a_flat_buffer(param: torch.Tensor) -> bool:
    return closures.is_deepspeeds(vars(param).get("get_full_hp_param"))


def has_zero3_attributes(param: torch.Tensor) -> bool:
    return type(vars(param).get(_ZERO3_SIGN)) is ZeroParamType


def has_engine_attributes(param: torch.Tensor) -> bool:
    return views_a_flat_buffer(param) or (has_zero3_attributes(param) and vars(param).get("_z3_optimizer") is not None)


def has_lost_its_shard(param: Any) -> bool:
    """Return whether the shard was dropped or emptied by hand, and no gathered copy makes up for it."""
    if not has_zero3_attributes(param) or "ds_shape" not in vars(param):
        return False
    if not partitions.is_partitioned(param):
        return bool(param.ds_numel and not param.numel())
    stored = partitions.shard(param)
    return partitions.is_in_memory(param) and stored.numel() < param.ds_tensor.ds_numel


def user_attributes(params: Iterable[torch.Tensor]) -> dict[torch.Tensor, dict[str, Any]]:
    """Return the attributes that a new engine may overwrite, on parameters that no engine has touched."""
    names = {*FLAT_OPTIMIZER_NAMES, *_ZERO3_ENGINE, *_SHARD, *_SHARD_FUNCTIONS, *_OPTIONAL}
    untouched = (p for p in params if vars(p) and not views_a_flat_buffer(p) and not has_zero3_attributes(p))
    return {p: found for p in untouched if (found := {name: vars(p)[name] for name in names & vars(p).keys()})}


def keep_for_user(param: torch.Tensor, attributes: dict[str, object]) -> None:
    """Have these attributes put back when the last of DeepSpeed's go."""
    vars(param).setdefault(_USERS, attributes)


def _give_back(param: torch.Tensor) -> None:
    vars(param).update(vars(param).get(_USERS, ()))
    vars(param).pop(_USERS, None)


def _drop(param: torch.Tensor, names: Iterable[str]) -> None:
    state = vars(param)
    for name in filter(state.__contains__, names):
        del state[name]


def plain_attributes(param: torch.Tensor, state: dict[str, object]) -> dict[str, object]:
    """Return a pickled parameter's attributes without DeepSpeed's. It changes nothing."""
    names = {*FLAT_OPTIMIZER_NAMES} if views_a_flat_buffer(param) else set()
    if has_zero3_attributes(param):
        functions = (name for name in _SHARD_FUNCTIONS if closures.is_deepspeeds(state.get(name)))
        names.update(_SHARD, _ZERO3_ENGINE, functions, (_ZERO3_SIGN, _USERS, "comm_dtype", "comm"))
    return {**{name: value for name, value in state.items() if name not in names}, **vars(param).get(_USERS, {})}


def strip_flat_optimizer(param: torch.Tensor) -> None:
    """Remove the attributes of ZeRO-1, ZeRO-2 and the bf16 optimizer.

    A name goes only where DeepSpeed put it there: `grad_accum` can be a user's too.
    """
    is_bf16_optimizers = "_hp_grad" in vars(param) and "param_idx_in_group" not in vars(param)
    if views_a_flat_buffer(param) and not is_bf16_optimizers:
        _drop(param, _ZERO12)
    if views_a_flat_buffer(param):
        _drop(param, _FLAT_OPTIMIZER)


def strip_engine(param: torch.Tensor, optional: Collection[str]) -> None:
    """Remove an engine's attributes. A ZeRO-3 parameter is left as `zero.Init` makes it."""
    strip_flat_optimizer(param)
    _drop(param, (*_ZERO3_ENGINE, *optional) if has_zero3_attributes(param) else optional)
    pytorch.remove_gradient_hooks(param, closures.is_engine_hook)
    if partitions.is_partitioned(param):
        vars(param).update(ds_persist=False, is_external_param=False, ds_secondary_tensor=None)
    else:  # Partitioning it may have failed half way.
        strip_shard(param)


def strip_shard(param: torch.Tensor) -> None:
    """Remove ZeRO-3's attributes, and with them the shard."""
    if has_zero3_attributes(param):
        _strip_zero3(param)
    _give_back(param)


def references_from_attributes(param: torch.Tensor) -> int:
    """Return how many references to a ZeRO-3 parameter come from the functions among its own attributes."""
    functions = [vars(param).get(name) for name in ("all_gather", "item", "ds_summary")]
    cells = {id(cell): found for function in functions for cell, found in closures.cells(function, 0)}
    held = [*cells.values(), *functions]
    return sum(found is param or getattr(found, "__self__", None) is param for found in held if found is not None)


def _strip_zero3(param: torch.Tensor) -> None:
    _drop(param, (*_SHARD, *_ZERO3_ENGINE))
    state = vars(param)
    # `all_gather_coalesced` refers to itself. Through the cells that these functions share, that cycle would keep
    # the parameter and the `zero.Init` object alive until the next collection.
    if closures.is_deepspeeds(state.get("all_gather")):
        for cell, _ in closures.cells(state["all_gather"], 0):
            del cell.cell_contents
    _drop(
        param, [name for name in filter(state.__contains__, _SHARD_FUNCTIONS) if closures.is_deepspeeds(state[name])]
    )
    del state[_ZERO3_SIGN]
    pytorch.shrink_attributes(param)
