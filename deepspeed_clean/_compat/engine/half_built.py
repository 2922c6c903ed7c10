"""An engine whose constructor raised. Its parts, and sometimes the weights, exist only in the traceback's frames."""

import traceback
from types import TracebackType
from typing import Any

import torch
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload

from .. import closures
from ..model import fp8, parameters
from ..zero3 import partitions
from . import anatomy


def recover_parts(engine: Any, trace: TracebackType | None) -> None:
    """Attach the unfinished parts to the engine, and put weights that were in transit back on their parameters."""
    state = vars(engine)
    for frame, _ in traceback.walk_tb(trace):
        if not frame.f_globals.get("__name__", "").startswith("deepspeed."):
            continue
        variables = frame.f_locals
        owner = variables.get("self")
        if frame.f_code.co_name == "defragment":
            _restore_shards(variables)
        elif frame.f_code.co_name == "__init__" and isinstance(owner, DeepSpeedZeRoOffload):
            state["parameter_offload"] = owner
        elif frame.f_code.co_name == "__init__" and _wraps(owner, state.get("basic_optimizer")):
            state["optimizer"] = owner
            _restore_flat_group(owner, variables.get("flattened_buffer"))
        variables.clear()  # Up to Python 3.12 this is a copy that would outlive `frame.clear()`.
    for param in filter(partitions.is_partitioned, anatomy.parameters_of(engine)):
        if not hasattr(partitions.shard(param), "final_location"):  # Allocated, and not yet filled.
            parameters.strip_shard(param)
    _turn_back_unpartitioned(engine)


def _wraps(owner: Any, optimizer: Any) -> bool:
    wrapped = getattr(owner, "__dict__", {}).get("optimizer")
    return closures.is_deepspeeds(type(owner)) and optimizer is not None and wrapped is optimizer


def _restore_shards(variables: dict[str, Any]) -> None:
    """ZeRO-3 empties its shards into one buffer, on the device or the host, before it points them at their places."""
    buffer = variables.get("device_buffer", variables.get("cpu_buffer"))
    for shard, offset, numel in variables.get("tensor_infos", ()):
        if buffer is not None and shard.numel() != numel:
            shard.data = buffer.narrow(0, offset, numel)


def _restore_flat_group(optimizer: Any, flat: torch.Tensor | None) -> None:
    """When device memory is short, ZeRO-1 and 2 flatten a group on the host, and leave its parameters empty."""
    state = vars(optimizer)
    if not state.get("bit16_groups"):
        return
    index = len(state["bit16_groups"]) - 1
    shapes = [meta.shape for group in state["round_robin_bit16_meta"][index:] for meta in group]
    params = state["round_robin_bit16_groups"][index] if shapes else []
    emptied = any("cpu_data" not in vars(p) and p.shape != shape for p, shape in zip(params, shapes, strict=True))
    for param in state["bit16_groups"][index]:
        if "cpu_data" in vars(param):
            fp8.assign(param, vars(param).pop("cpu_data"))
    if emptied:
        if len(state["bit16_groups_flat"]) == index:
            state["bit16_groups_flat"].append(flat)
        optimizer._update_model_bit16_weights(index)


def _turn_back_unpartitioned(engine: Any) -> None:
    """ZenFlow transposes every matrix before ZeRO-3 partitions it. Teardown turns back the partitioned ones."""
    optimizer, model = vars(engine).get("optimizer"), anatomy.model_of(engine)
    if model is not None and anatomy.stage_of(engine) == 3 and getattr(optimizer, "__dict__", {}).get("zenflow"):
        for param in model.parameters():
            if partitions.is_partitioned(param):
                partitions.mark_transposed(param)
            elif param.dim() == 2:
                param.data = param.data.t().contiguous()


def disown(engine: Any, optimizer: Any) -> None:
    """Make the engine's parts forget an optimizer, so that teardown leaves it to the user."""
    for part in anatomy.parts_of(engine).values():
        if part is not optimizer:
            vars(part).update({name: None for name, value in vars(part).items() if value is optimizer})
