"""Pipeline, tensor and expert parallelism: ranks that hold different weights, and the process groups between them."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import deepspeed.comm
import torch.distributed as dist
from deepspeed.moe import sharded_moe
from deepspeed.runtime.pipe import p2p
from deepspeed.runtime.pipe.module import PipelineModule
from deepspeed.utils import groups
from torch import nn

from . import closures, process, pytorch

_TENSOR_PARALLEL_STATE = (
    "_TENSOR_MODEL_PARALLEL_GROUP",
    "_MODEL_PARALLEL_GROUP",
    "_DATA_PARALLEL_GROUP",
    "_MPU_TENSOR_MODEL_PARALLEL_WORLD_SIZE",
    "_MPU_TENSOR_MODEL_PARALLEL_RANK",
)


def splits(modules: Iterable[nn.Module], engine: Any = None) -> list[str]:
    """The kinds of parallelism that leave this rank with only a part of the model."""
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


def _destroy(group: Any) -> None:
    if pytorch.is_live_subgroup(group):
        dist.destroy_process_group(group)


def disconnect(module: nn.Module) -> None:
    """Take from a module the process groups that it cannot use without an engine."""
    if isinstance(module, sharded_moe.MOELayer) and module.ep_size == 1:
        _forget_expert_group(module)
    elif isinstance(module, PipelineModule):
        if p2p._grid is module._grid:
            p2p._grid = p2p._groups = None
        # The attributes are removed, not set to None, which DeepSpeed would take for the world group.
        for holder in (vars(module), vars(module._grid), *module.tied_comms.values()):
            for name in [name for name, value in holder.items() if isinstance(value, dist.ProcessGroup)]:
                _destroy(holder[name])
                del holder[name]


def _forget_expert_group(layer: Any) -> None:
    layer.ep_group = None
    if hasattr(layer.gate, "ep_group"):
        layer.gate.ep_group = None


def reconnect(module: nn.Module) -> None:
    """Needs every rank. Prepare a module that has had an engine for another."""
    if isinstance(module, sharded_moe.MOELayer):
        _forget_expert_group(module)  # The new engine sets it, and refuses to replace one.
    elif isinstance(module, PipelineModule) and "world_group" not in vars(module):
        module.world_group = deepspeed.comm.new_group(ranks=range(dist.get_world_size()))
        # In place, because `deepspeed.initialize` has taken the grid already.
        type(module._grid).__init__(module._grid, process_group=module.world_group, topology=module._topo)
        module.tied_comms = module._index_tied_modules()


def layout_of(engine: Any) -> dict[str, Any]:
    """The objects through which an engine set the parallel layout of the whole process."""
    return {name: vars(engine).get(name) for name in ("mpu", "mesh_device")}


def forget_layout(layout: dict[str, Any], others: Sequence[Any]) -> None:
    """DeepSpeed would apply an engine's layout to every later engine."""
    for name, value in layout.items():
        remaining = [found for other in others if (found := vars(other).get(name)) is not None]
        if value is None or any(value is found for found in remaining):
            continue
        if getattr(groups, name, None) is value:
            setattr(groups, name, remaining[-1] if remaining else None)
        if value is groups:  # AutoTP uses this module as its mpu.
            _forget_tensor_parallelism()


def _forget_tensor_parallelism() -> None:
    """The groups themselves stay: the model's layers need them to run."""
    for name in _TENSOR_PARALLEL_STATE:
        setattr(groups, name, None)
    sys.modules["deepspeed.module_inject.layers"].set_autotp_mode(training=False)
    recorded = sys.modules.get("deepspeed.runtime.tensor_parallel.init_utils")
    if recorded is not None:
        vars(recorded)["_TP_MODEL_INIT_ARGS"] = None


def release_hpz_group() -> None:
    """Every later ZeRO-3 engine would use this group, whether it asked for hpZ or not."""
    group = groups._ZERO_PARAM_INTRA_PARALLEL_GROUP
    if group is not None and not process.has_shards_from(lambda init: init.get("zero_param_process_group") is group):
        groups._ZERO_PARAM_INTRA_PARALLEL_GROUP = None
        _destroy(group)


def clear_expert_samplers() -> None:
    for cache in (sharded_moe.uniform_map, sharded_moe.gumbel_map, sharded_moe.exp_selection_uniform_map):
        cache.clear()
