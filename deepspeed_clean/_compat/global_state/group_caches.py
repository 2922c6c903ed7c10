"""Where DeepSpeed keeps the process groups that it makes: in globals, on engines and on layers."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch.distributed as dist
from deepspeed.moe.sharded_moe import MOELayer
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.pipe import p2p
from deepspeed.runtime.pipe.module import PipelineModule
from deepspeed.runtime.zero.partition_parameters import Init
from deepspeed.utils import groups
from torch import nn

from ... import heap
from .. import closures, pytorch
from ..engine.anatomy import ENGINE_CLASSES
from ..pytorch import distributed

_TENSOR_PARALLEL = ("_TENSOR_MODEL_PARALLEL_GROUP", "_MODEL_PARALLEL_GROUP", "_DATA_PARALLEL_GROUP")
_TENSOR_PARALLEL_SIZES = ("_MPU_TENSOR_MODEL_PARALLEL_WORLD_SIZE", "_MPU_TENSOR_MODEL_PARALLEL_RANK")
_HPZ = "_ZERO_PARAM_INTRA_PARALLEL_GROUP"
MAKES_HPZ_GROUP = "_create_zero_param_parallel_group"
_EXPERT = ("_EXPERT_PARALLEL_GROUP", "_EXPERT_DATA_PARALLEL_GROUP")
_EXPERT_NOTES = (
    "_EXPERT_PARALLEL_GROUP_RANKS",
    "_EXPERT_DATA_PARALLEL_GROUP_RANKS",
    "_EXPERT_DATA_PARALLEL_GROUP_TABLE",
)


def groups_in(holder: object) -> list[dist.ProcessGroup]:
    """Return the process groups among an object's attributes, or a dictionary's values."""
    values = holder.values() if type(holder) is dict else getattr(holder, "__dict__", {}).values()
    return [value for value in values if type(value) is dist.ProcessGroup]


def pipeline_holders(module: nn.Module) -> list[dict[str, object]]:
    return [vars(module), vars(module._grid), *vars(module).get("tied_comms", {}).values()]


def made_for(modules: list[nn.Module], mpus: Iterable[object]) -> Iterator[tuple[str, Iterable[Any]]]:
    """Yield, by kind, the groups that DeepSpeed has made for these modules. Those of a user's `mpu` are left out."""
    for module in modules:
        if isinstance(module, PipelineModule):
            yield "pipeline", [group for holder in pipeline_holders(module) for group in groups_in(holder)]
    if any(mpu is groups for mpu in mpus):  # AutoTP uses this module as its mpu.
        yield "tensor", [getattr(groups, name, None) for name in _TENSOR_PARALLEL]
    if groups._EXPERT_PARALLEL_GROUP:
        used = {vars(module).get("ep_group") for module in modules if closures.is_deepspeeds(type(module))}
        for name in [name for name, group in groups._EXPERT_PARALLEL_GROUP.items() if group in used]:
            yield name, [getattr(groups, table).get(name) for table in _EXPERT]
    if hpz_group() is not None:
        yield "hpz", {vars(param).get("ds_zero_param_process_group") for param in pytorch.parameters_of(modules)}


def hpz_group() -> dist.ProcessGroup | None:
    return getattr(groups, _HPZ)  # type: ignore[no-any-return]


def forget_hpz_group() -> None:
    setattr(groups, _HPZ, None)


def backend() -> object:
    """Return the object that `deepspeed.init_distributed` has made, or None."""
    return sys.modules["deepspeed.comm.comm"].cdb


def has_had_a_world() -> bool:
    return backend() is not None


def cached() -> set[dist.ProcessGroup]:
    holders = (groups, groups.mpu, p2p._grid, *(getattr(groups, table) for table in _EXPERT))
    return {group for holder in holders for group in groups_in(holder)}


def of_engines(engines: Iterable[DeepSpeedEngine]) -> set[dist.ProcessGroup]:
    found: set[dist.ProcessGroup] = set()
    for engine in engines:
        state = vars(engine)
        experts = state.get("expert_parallel_group") if state.get("has_moe_layers") else None
        found.update(*map(groups_in, (engine, state.get("mpu"), experts)))
    return found


def used_in_training(engine: DeepSpeedEngine) -> set[dist.ProcessGroup]:
    """Return the groups on which the engine gathers weights and reduces gradients. Each of their ranks lists them."""
    state, wrapper = vars(engine), getattr(vars(engine).get("optimizer"), "__dict__", {})
    found = [dist.group.WORLD, state.get("seq_data_parallel_group"), *(wrapper.get("real_dp_process_group") or ())]
    found += {vars(param).get("ds_process_group") for param in engine.module.parameters()}
    return {group for group in found if type(group) is dist.ProcessGroup}


def has_lost_its_group(engine: DeepSpeedEngine) -> bool:
    group = vars(engine).get("seq_data_parallel_group")
    return type(group) is dist.ProcessGroup and not distributed.is_alive(group)


def of_models() -> set[dist.ProcessGroup]:
    """Return the groups that DeepSpeed's layers and ZeRO-3's shards need. Searches the heap."""
    layers = [kind for kind in heap.with_subclasses([nn.Module]) if closures.is_deepspeeds(kind)]
    holders = heap.instances(Init, *(kind for kind in layers if not issubclass(kind, ENGINE_CLASSES)))
    return {group for holder in holders for group in groups_in(holder)}


def forget(is_gone: Callable[[object], bool]) -> None:
    """Take groups out of DeepSpeed's globals, so that the next engine makes new ones."""

    def has_lost(holder: object) -> bool:
        return any(map(is_gone, groups_in(holder)))

    if has_lost({name: getattr(groups, name, None) for name in _TENSOR_PARALLEL}):
        forget_tensor_parallelism()
    if groups.mpu is not groups and has_lost(groups.mpu):
        groups.mpu = None
    if has_lost(p2p._grid):
        p2p._grid = p2p._groups = None
    for key in list(groups._EXPERT_PARALLEL_GROUP):
        if has_lost({table: getattr(groups, table).get(key) for table in _EXPERT}):
            for table in (*_EXPERT, *_EXPERT_NOTES):
                getattr(groups, table, {}).pop(key, None)
    if has_lost(groups._ALL_TO_ALL_GROUP):
        groups._ALL_TO_ALL_GROUP.clear()
    for name in ("_WORLD_GROUP", _HPZ):
        if has_lost({name: getattr(groups, name)}):
            setattr(groups, name, None)


def forget_destroyed() -> None:
    """Forget the groups that no longer exist. `torch.distributed.destroy_process_group` does not tell DeepSpeed."""
    forget(lambda group: not distributed.is_alive(group))


def forget_tensor_parallelism() -> None:
    for name in (*_TENSOR_PARALLEL, *_TENSOR_PARALLEL_SIZES):
        setattr(groups, name, None)
    if groups.mpu is groups:
        groups.mpu = None
    if hasattr(layers := sys.modules["deepspeed.module_inject.layers"], "set_autotp_mode"):
        layers.set_autotp_mode(training=False)
    if (recorded := sys.modules.get("deepspeed.runtime.tensor_parallel.init_utils")) is not None:
        vars(recorded)["_TP_MODEL_INIT_ARGS"] = None


def release_expert_group(layer: MOELayer) -> None:
    """Take a MoE layer's own group from it, where that is possible.

    The layer needs no group of one rank, and the default group serves as well as another of all ranks.
    """
    if layer.ep_size == 1:
        set_expert_group(layer, None)
    elif distributed.is_alive(layer.ep_group) and layer.ep_size == dist.get_world_size():
        set_expert_group(layer, dist.group.WORLD)


def set_expert_group(layer: MOELayer, group: dist.ProcessGroup | None) -> None:
    layer.ep_group = group
    if hasattr(layer.gate, "ep_group"):
        layer.gate.ep_group = group
