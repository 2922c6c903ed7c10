"""ZeRO-3 parameters: reading their shards, and bringing gathered ones to rest."""

from collections.abc import Iterable, MutableMapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.zero import partition_parameters
from deepspeed.runtime.zero.partition_parameters import Init, ZeroParamStatus
from torch import nn

from . import closures, engines
from .spread import Spread


def is_partitioned(param: torch.Tensor) -> bool:
    """Whether the parameter has a ZeRO-3 shard, be it gathered at the moment or not."""
    return vars(param).get("ds_tensor") is not None


def is_gathered(param: Any) -> bool:
    return bool(param.ds_status == ZeroParamStatus.AVAILABLE)


def is_in_flight(param: Any) -> bool:
    return bool(param.ds_status == ZeroParamStatus.INFLIGHT)


def has_its_shape(param: Any) -> bool:
    return bool(param.shape == param.ds_shape)


def shard(param: Any) -> torch.Tensor:
    tensor: torch.Tensor = param.ds_tensor
    return tensor


def group_of(param: Any) -> dist.ProcessGroup | None:
    return param.ds_process_group or dist.group.WORLD


def initializer(param: Any) -> Any:
    """The `zero.Init` object that partitioned the parameter."""
    return next((found for _, found in closures.cells(param.all_gather, 0) if isinstance(found, Init)), None)


def is_quantized(param: Any) -> bool:
    return hasattr(param.ds_tensor, "ds_quant_scale")


def spread(param: Any) -> Spread:
    stored = param.ds_tensor
    dtype, device = (param.dtype, None) if is_quantized(param) else (stored.dtype, stored.device)
    return Spread(lambda: _read_shard(param), stored.ds_numel, 0, param.ds_shape, dtype, device, group_of(param))


def _read_shard(param: Any) -> torch.Tensor:
    stored = shard(param).data
    if is_quantized(param):
        device = initializer(param).local_device
        scale = param.ds_tensor.ds_quant_scale
        quantizer = partition_parameters.get_weight_quantizer()
        stored = quantizer.dequantize(stored.to(device), scale.to(device), dtype=param.dtype)
    return stored.view(-1)


def prefetch_registries(modules: Iterable[nn.Module]) -> list[MutableMapping[Any, Any]]:
    """The tables that map a parameter in flight to the handle of its gather."""
    found = (vars(module).get("ds_inflight_param_registry") for module in modules)
    return [registry for registry in found if registry is not None]


def finish_prefetch(param: Any, registries: Iterable[MutableMapping[Any, Any]]) -> None:
    """Wait until a parameter in flight has arrived. Blocks if another rank never started that gather."""
    for registry in registries:
        if param in registry:
            registry[param].wait()
            del registry[param]


def gathers_exactly(param: Any) -> bool:
    """False where gathering rounds (autocast's communication dtype, quantized weights), so that the copy is worse."""
    rounded = vars(param).get("comm_dtype", param.dtype) != param.dtype
    return not (rounded or is_quantized(param) or getattr(initializer(param), "quantized_weights", False))


def repartition(param: Any, *, write: bool) -> None:
    """Release a parameter's gathered copy. In write mode this rank's shard is first updated from it."""
    param.ds_active_sub_modules.clear()
    if is_gathered(param):
        param.partition(has_been_updated=write)
    elif param.numel():  # An abandoned prefetch, or the placeholder of a leaf module.
        param.data = param.data.new_empty(0)
    param.ds_status = ZeroParamStatus.NOT_AVAILABLE


def replace_shard(param: Any, values: torch.Tensor) -> None:
    """Give a resting parameter a shard of another dtype."""
    param.ds_tensor.data = values
    param.data = param.data.new_empty(0, dtype=values.dtype)


def adapt_shards(params: Sequence[Any], config: Any) -> None:
    """Give resting shards the dtype and device that an engine with this configuration takes for granted."""
    offload = config.zero_config.offload_param
    offloaded = offload is not None and offload.device != "none"
    dtype = engines.training_dtype(config)
    floating = [param for param in params if param.is_floating_point() and not is_quantized(param)]
    # In a mix that includes the training dtype, the others were kept in fp32 on purpose.
    if dtype is not None and all(param.dtype != dtype for param in floating):
        for param in floating:
            replace_shard(param, shard(param).data.to(dtype))
    for param in () if offloaded else params:
        shard(param).data = shard(param).data.to(param.device)
