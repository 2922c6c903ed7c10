"""ZeRO-3 parameters: their shards, their status and their prefetches."""

from collections.abc import Iterable, MutableMapping
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.zero import partition_parameters
from deepspeed.runtime.zero.partition_parameters import Init, ZeroParamStatus
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from .. import closures
from ..pytorch import distributed
from . import nvme

PrefetchRegistry = MutableMapping[torch.Tensor, Any]  # The handle of each gather that is in flight.

RELEASES = "_partition"  # The method of `zero.Init` through which every gathered copy is dropped.
COPIES, EDITS = "_deepspeed_clean_copies", "_deepspeed_clean_edits"
_TRANSPOSED = "_deepspeed_clean_transposed"
_RELEASE: tuple[int, int, int] = (
    deepspeed.__version_major__,
    deepspeed.__version_minor__,
    deepspeed.__version_patch__,
)
# Older releases count on gathers to finish in order, which gloo does not promise. Nothing but the version shows that.
WAITS_ONLY_FOR_LAST_GATHER = _RELEASE < (0, 19, 8)


def is_partitioned(param: torch.Tensor) -> bool:
    """Return whether the parameter has a ZeRO-3 shard, be it gathered at the moment or not."""
    return vars(param).get("ds_tensor") is not None


def number_of(param: torch.Tensor) -> int | None:
    """Return a ZeRO-3 parameter's serial number, which is the same on every rank."""
    return vars(param).get("ds_id")


def is_gathered(param: Any) -> bool:
    return bool(param.ds_status == ZeroParamStatus.AVAILABLE)


def is_in_flight(param: Any) -> bool:
    return bool(param.ds_status == ZeroParamStatus.INFLIGHT)


def has_its_shape(param: Any) -> bool:
    return bool(param.shape == param.ds_shape)


def whole_shape(param: Any) -> torch.Size:
    if not is_partitioned(param):
        return param.shape  # type: ignore[no-any-return]
    return torch.Size(reversed(param.ds_shape) if is_transposed(param) else param.ds_shape)


def extent(param: Any) -> tuple[int, torch.Size]:
    """Return the elements in each rank's shard, and the shape that the shards make up."""
    return param.ds_tensor.ds_numel, param.ds_shape


def secondary_shard(param: torch.Tensor) -> torch.Tensor | None:
    """Return the larger shard that hpZ keeps, so that the backward pass gathers within a node."""
    return vars(param).get("ds_secondary_tensor")


def shard(param: Any) -> torch.Tensor:
    tensor: torch.Tensor = param.ds_tensor
    return tensor


def stored(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor that has this rank's values: a ZeRO-3 parameter's shard, and any other tensor itself."""
    return shard(tensor) if is_partitioned(tensor) else tensor


def group_of(param: Any) -> dist.ProcessGroup | None:
    # MiCS, which ends with release 0.18, partitions over a smaller group.
    return getattr(vars(param).get("comm"), "param_shard_group", param.ds_process_group) or dist.group.WORLD


def replica_groups(params: Iterable[Any]) -> list[Any]:
    """Return the groups of all ranks that train these parameters under MiCS, and not just of those with one copy."""
    return list(
        {
            param.ds_process_group or dist.group.WORLD
            for param in params
            if "comm" in vars(param) and is_partitioned(param)
        }
    )


def initializer(param: Any) -> Init:
    """Return the `zero.Init` object that partitioned the parameter."""
    return next((found for _, found in closures.cells(param.all_gather, 0) if isinstance(found, Init)), None)


def move_to_new_world(param: Any) -> bool:
    """Give a shard whose process group has been destroyed the default one. Return False if it does not fit."""
    for state in (vars(param), getattr(initializer(param), "__dict__", {})):
        for name, group in list(state.items()):
            if type(group) is dist.ProcessGroup and not distributed.is_alive(group):
                if (group.size(), group.rank()) != (dist.get_world_size(), dist.get_rank()):
                    return False
                state[name] = dist.group.WORLD
    return True


def is_quantized(param: Any) -> bool:
    return hasattr(param.ds_tensor, "ds_quant_scale")


def is_in_memory(param: torch.Tensor) -> bool:
    """Return whether the shard's values can be used as they lie."""
    return not is_quantized(param) and not nvme.is_on_disk(param)


def mark_transposed(param: Any) -> None:
    """Note that a shard is transposed.

    ZenFlow transposes matrices before ZeRO-3 partitions them, and turns them back only for each forward pass.
    """
    if len(param.ds_shape) == 2 and getattr(initializer(param), "module", None) is not None:
        vars(param.ds_tensor)[_TRANSPOSED] = True


def is_transposed(param: torch.Tensor) -> bool:
    return is_partitioned(param) and _TRANSPOSED in vars(shard(param))


def read_shard(param: Any) -> torch.Tensor:
    values = nvme.read_shard(param) if nvme.is_on_disk(param) else shard(param).data
    if is_quantized(param):
        device = initializer(param).local_device
        scale = param.ds_tensor.ds_quant_scale
        quantizer = partition_parameters.get_weight_quantizer()
        values = quantizer.dequantize(values.to(device), scale.to(device), dtype=param.dtype)
    return values.view(-1)


def write_shard(param: torch.Tensor, values: torch.Tensor) -> None:
    """Overwrite a shard in place, up to the padding."""
    if nvme.is_on_disk(param):
        nvme.write_shard(param, values)
    else:
        shard(param).data.view(-1)[: len(values)] = values


def drop_secondary_shard(param: torch.Tensor) -> None:
    """Drop hpZ's shard. hpZ makes a new one in the next forward pass, as it does after each step."""
    vars(param)["ds_secondary_tensor"] = None


def prefetch_registries(modules: Iterable[nn.Module]) -> list[PrefetchRegistry]:
    """Return the tables that map a parameter in flight to the handle of its gather."""
    found = [vars(module).get("ds_inflight_param_registry") for module in modules]
    # Before 0.16 there is a dictionary of two: one for training and one for evaluation.
    return [each for entry in found if entry for each in (entry.values() if type(entry) is dict else [entry])]


def finish_prefetch(param: Any, registries: Iterable[PrefetchRegistry]) -> None:
    """Wait until a parameter in flight has arrived. Blocks if another rank never started that gather."""
    for registry in registries:
        if param in registry:
            registry[param].wait()
            del registry[param]


def is_gathered_inexactly(param: Any) -> bool:
    """Return whether DeepSpeed rounds or quantizes the parameter when it gathers it."""
    rounded = vars(param).get("comm_dtype", param.dtype) != param.dtype
    return bool(rounded or is_quantized(param) or getattr(initializer(param), "quantized_weights", False))


def may_still_be_arriving(param: torch.Tensor) -> bool:
    group = group_of(param)
    return group is not None and group.size() > 1 and distributed.is_gloo(group) and WAITS_ONLY_FOR_LAST_GATHER


def forget_users(param: Any) -> None:
    """Forget which modules use the parameter.

    DeepSpeed refuses to release a parameter that a module is recorded as using.
    """
    param.ds_active_sub_modules.clear()


def drop_gathered_copy(param: Any) -> None:
    if param.numel():  # Also an abandoned prefetch, or the placeholder of a leaf module.
        param.data = param.data.new_empty(0)
    param.ds_status = ZeroParamStatus.NOT_AVAILABLE


def set_shard(param: Any, values: torch.Tensor) -> None:
    param.ds_tensor.data = values
    vars(param.ds_tensor).pop("ds_quant_scale", None)
    nvme.mark_in_memory(param)


def cut_from_base(param: Any) -> None:
    """Give the parameter a shard that has no base.

    A shard that began as a view keeps its base alive, whatever has been assigned to its `data` since.
    """
    old = shard(param)
    if old._base is not None:
        fresh = old.data
        vars(fresh).update({name: value for name, value in vars(old).items() if not name.startswith("ds_pin")})
        param.ds_tensor = fresh


def left_gathered(params: Iterable[Any]) -> list[Any]:
    """Return the parameters that are whole, though ZeRO-3 does not mean to keep them so. An entry may be None."""
    whole = ZeroParamStatus.AVAILABLE
    return [param for param in params if getattr(param, "ds_status", None) is whole and not param.ds_persist]


def is_persistent(param: Any) -> bool:
    return bool(param.ds_persist)


def stays_whole(param: torch.Tensor) -> bool:
    """Return whether this is one of the small parameters that ZeRO-3 keeps gathered, and is so now."""
    return is_partitioned(param) and is_gathered(param) and has_its_shape(param) and is_persistent(param)


def has_no_replicas(param: torch.Tensor) -> bool:
    """Return whether each element of the parameter rests on one rank only."""
    return is_partitioned(param) and not is_persistent(param) and not replica_groups([param])


def is_in_use(param: Any) -> bool:
    return bool(param.ds_active_sub_modules)


def stored_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the tensor or its shard, and the scales of a shard that ZeRO++ has quantized."""
    scales = vars(values := stored(tensor)).get("ds_quant_scale")
    return [values] if scales is None else [values, scales]


def is_placeholder(tensor: torch.Tensor) -> bool:
    """Return whether this is a ZeRO-3 parameter that does not have its values at the moment."""
    return is_partitioned(tensor) and not is_gathered(tensor)


def set_gathered_copy(param: Any, whole: torch.Tensor) -> None:
    param.data, param.ds_status = whole, ZeroParamStatus.AVAILABLE


def gather_now(param: Any) -> None:
    """Needs the ranks of its group. Gathers the parameter as ZeRO-3 does one that a forward pass did not announce."""
    param.all_gather()


def write_secondary_shard(param: torch.Tensor, whole: torch.Tensor) -> None:
    if (stored := secondary_shard(param)) is not None:
        start = initializer(param).rank_in_group * len(stored)
        values = whole.reshape(-1)[start : start + len(stored)]
        stored.data[: len(values)] = values


def note_gathered_copy(param: torch.Tensor) -> None:
    """Remember the storage of a gathered parameter, which a view can keep after ZeRO-3 has released it."""
    others = [each for each in earlier_copies(param) if each.cdata != param.untyped_storage()._cdata]
    vars(param)[COPIES] = [*others, StorageWeakRef(param.untyped_storage())]


def earlier_copies(param: torch.Tensor) -> list[StorageWeakRef]:
    return [each for each in vars(param).get(COPIES, ()) if not each.expired()]
