"""Pipeline, tensor and expert parallelism: ranks that hold different weights, and the process groups between them."""

from collections.abc import Iterable, Sequence
from typing import Any

import deepspeed.comm
import torch.distributed as dist
from deepspeed.moe import sharded_moe
from deepspeed.moe.utils import is_moe_param
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.pipe import p2p
from deepspeed.runtime.pipe.module import PipelineModule
from deepspeed.utils import groups
from torch import nn

from .. import closures
from . import group_caches, process


def splits(modules: Iterable[nn.Module], engine: DeepSpeedEngine | None = None) -> list[str]:
    """Return the kinds of parallelism that leave this rank with only a part of the model."""
    modules = list(modules)
    theirs = {kind for kind in set(map(type, modules)) if any(map(closures.is_deepspeeds, kind.__mro__))}
    found = {split for module in modules if type(module) in theirs and (split := _split_of(module))}
    if engine is not None and "pipeline" not in found and vars(engine).get("mp_world_size", 1) > 1:
        found.add("tensor")
    return sorted(found)


def _split_of(module: nn.Module) -> str | None:
    state = vars(module)
    if isinstance(module, PipelineModule) and module.num_stages > 1:
        return "pipeline"
    if state.get("ep_size", 1) > 1:
        return "expert"
    group = state.get("mp_group")
    # `zero_shards` is OptimizedLinear's way of dividing its base weight.
    return "tensor" if (group is not None and group.size() > 1) or state.get("zero_shards", 1) > 1 else None


def replica_group(engine: DeepSpeedEngine, param: Any) -> dist.ProcessGroup | None:
    """Return the ranks among which the engine replicates such a parameter, if they are several."""
    if "ds_optim_param" in vars(param):  # A part of OptimizedLinear's base weight.
        return None
    of_experts = engine.expert_data_parallel_group
    group = of_experts.get(param.group_name) if is_moe_param(param) else engine.seq_data_parallel_group
    return group if group is not None and group.size() > 1 else None


def averages_gradients(engine: DeepSpeedEngine) -> bool:
    """Return False if a script has the ranks train apart, as local SGD does."""
    return bool(engine.enable_backward_allreduce)


def disconnect(module: nn.Module, *, has_weights: bool) -> None:
    """Take from a module the process groups that it cannot use without an engine, or without weights."""
    if isinstance(module, PipelineModule):
        if p2p._grid is module._grid:
            p2p._grid = p2p._groups = None
        # The attributes are removed, not set to None, which DeepSpeed would take for the world group.
        for holder in group_caches.pipeline_holders(module):
            for name in [name for name, value in holder.items() if isinstance(value, dist.ProcessGroup)]:
                del holder[name]
    elif not has_weights and closures.is_deepspeeds(type(module)):
        state = vars(module)
        state.update({name: None for name, value in state.items() if isinstance(value, dist.ProcessGroup)})
    elif isinstance(module, sharded_moe.MOELayer):
        group_caches.release_expert_group(module)


def reconnect(module: nn.Module) -> None:
    """Needs every rank. Prepare a module that has had an engine for another."""
    if isinstance(module, sharded_moe.MOELayer):
        group_caches.set_expert_group(module, None)  # The new engine sets it, and refuses to replace one.
    elif isinstance(module, PipelineModule) and "world_group" not in vars(module):
        module.world_group = deepspeed.comm.new_group(ranks=range(dist.get_world_size()))
        # In place, because `deepspeed.initialize` has taken the grid already.
        type(module._grid).__init__(module._grid, process_group=module.world_group, topology=module._topo)
        module.tied_comms = module._index_tied_modules()


def layout_of(engine: DeepSpeedEngine) -> dict[str, Any]:
    """Return the objects through which an engine set the parallel layout of the whole process."""
    return {name: vars(engine).get(name) for name in ("mpu", "mesh_device")}


def forget_layout(layout: dict[str, object], others: Sequence[DeepSpeedEngine]) -> None:
    """Take an engine's parallel layout out of DeepSpeed's globals.

    DeepSpeed would apply an engine's layout to every later engine.
    """
    for name, value in layout.items():
        remaining = [found for other in others if (found := vars(other).get(name)) is not None]
        if value is None or any(value is found for found in remaining):
            continue
        if getattr(groups, name, None) is value:
            setattr(groups, name, remaining[-1] if remaining else None)
        if value is groups:  # AutoTP uses this module as its mpu.
            group_caches.forget_tensor_parallelism()


def has_hpz_shards() -> bool:
    """Return whether some model is still partitioned with DeepSpeed's current hpZ group."""
    group = group_caches.hpz_group()
    return group is not None and process.has_shards_from(lambda init: init.get("zero_param_process_group") is group)
