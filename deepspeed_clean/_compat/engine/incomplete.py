"""Engines that lack parts, which teardown puts together again.

If the constructor raised, the parts, and sometimes the weights, exist only in the traceback's frames. And nothing on
the model refers to the engine of an older release, so it is collected when the user drops it. Its optimizer, with all
the memory, stays hooked to the parameters: an orphan.
"""

import traceback
from collections.abc import Iterable
from types import SimpleNamespace, TracebackType
from typing import Any

import torch
from deepspeed.runtime.base_optimizer import DeepSpeedOptimizer
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from torch import nn

from ... import heap
from .. import closures
from ..model import fp8, modules, parameters
from ..zero3 import partitions
from . import anatomy


def recover_parts(engine: DeepSpeedEngine, trace: TracebackType | None) -> None:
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


def _wraps(owner: object, optimizer: object) -> bool:
    wrapped = getattr(owner, "__dict__", {}).get("optimizer")
    return closures.is_deepspeeds(type(owner)) and optimizer is not None and wrapped is optimizer


def _restore_shards(variables: dict[str, Any]) -> None:
    """Point emptied shards at their values.

    ZeRO-3 empties its shards into one buffer, on the device or the host, before it points them at their places.
    """
    buffer = variables.get("device_buffer", variables.get("cpu_buffer"))
    for shard, offset, numel in variables.get("tensor_infos", ()):
        if buffer is not None and shard.numel() != numel:
            shard.data = buffer.narrow(0, offset, numel)


def _restore_flat_group(optimizer: DeepSpeedOptimizer, flat: torch.Tensor | None) -> None:
    """Give emptied parameters their values back.

    When device memory is short, ZeRO-1 and 2 flatten a group on the host, and leave its parameters empty.
    """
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


def _turn_back_unpartitioned(engine: DeepSpeedEngine) -> None:
    """Turn back the matrices that have no shard.

    ZenFlow transposes every matrix before ZeRO-3 partitions it. Teardown turns back the partitioned ones.
    """
    optimizer, model = vars(engine).get("optimizer"), anatomy.model_of(engine)
    if model is not None and anatomy.stage_of(engine) == 3 and getattr(optimizer, "__dict__", {}).get("zenflow"):
        for param in model.parameters():
            if partitions.is_partitioned(param):
                partitions.mark_transposed(param)
            elif param.dim() == 2:
                param.data = param.data.t().contiguous()


def disown(engine: DeepSpeedEngine, optimizer: object) -> None:
    """Make the engine's parts forget an optimizer, so that teardown leaves it to the user."""
    for part in anatomy.parts_of(engine).values():
        if part is not optimizer:
            vars(part).update({name: None for name, value in vars(part).items() if value is optimizer})


def find_orphans(engines: Iterable[DeepSpeedEngine]) -> list[DeepSpeedOptimizer]:
    """Return the optimizers, and ZeRO-3's offload objects, that are part of none of these engines.

    Searches the heap.
    """
    taken = {id(part) for engine in engines for part in anatomy.parts_of(engine).values()}
    found = [each for each in heap.instances(DeepSpeedOptimizer, DeepSpeedZeRoOffload) if id(each) not in taken]
    inner = {id(part) for each in found for part in anatomy.parts_of(each).values() if part is not each}
    return [each for each in found if id(each) not in inner]


def parameters_of_orphan(orphan: DeepSpeedOptimizer) -> list[nn.Parameter]:
    model = vars(orphan).get("module")
    trained = [param for group in anatomy.groups_in(vars(orphan)) for param in group]
    return trained or ([] if model is None else list(model.parameters()))


def is_attached(orphan: DeepSpeedOptimizer) -> bool:
    """Return whether the orphan still hooks its model, which a teardown ends."""
    if (model := vars(orphan).get("module")) is not None:
        return modules.has_zero3_engine(model)
    return any(map(parameters.views_a_flat_buffer, parameters_of_orphan(orphan)))


def model_of_orphan(orphan: DeepSpeedOptimizer) -> nn.Module:
    """Return an orphan's model.

    Below ZeRO-3 it knows only the parameters' names. If the model is gone, a list of them stands for it.
    """
    if (model := vars(orphan).get("module")) is not None:
        return model  # type: ignore[no-any-return]
    names = vars(orphan).get("param_names") or {}
    for module in heap.instances(nn.Module) if names else ():
        if all(_parameter_at(module, name) is param for param, name in names.items()):
            return module  # type: ignore[no-any-return]
    return nn.ParameterList(parameters_of_orphan(orphan))


def _parameter_at(module: nn.Module, name: str) -> Any:
    *path, last = name.split(".")
    for step in path:
        module = getattr(module, "__dict__", {}).get("_modules", {}).get(step)
    return getattr(module, "__dict__", {}).get("_parameters", {}).get(last)


def stand_in(orphan: DeepSpeedOptimizer, model: nn.Module) -> DeepSpeedEngine:
    """Make an engine that has no more than a teardown reads."""
    state = vars(orphan)
    stage = 3 if "module" in state else 2 if state.get("partition_gradients") else int("bit16_groups" in state)
    engine = object.__new__(DeepSpeedEngine)
    config = SimpleNamespace(zero_optimization_stage=stage)
    vars(engine).update(module=model, optimizer=orphan, basic_optimizer=state.get("optimizer"), _config=config)
    anatomy.mark_destroyed(engine)
    return engine
