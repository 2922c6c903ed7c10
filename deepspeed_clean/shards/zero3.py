"""ZeRO-3 parameters: describing their shards, writing gathered copies back, and changing the shards."""

import dataclasses
import functools
from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch
from deepspeed.runtime.config import DeepSpeedConfig
from torch import nn

from .._compat import accelerator, anatomy, distributed, nvme, partitions
from ..distributed import streams
from ..memory import copying
from .sharded import ShardedTensor


def shard_of(param: torch.Tensor) -> ShardedTensor:
    stored, (part_numel, shape) = partitions.shard(param), partitions.extent(param)
    dtype, device = (stored.dtype, stored.device) if partitions.is_in_memory(param) else (param.dtype, None)
    read, write = functools.partial(partitions.read_shard, param), functools.partial(partitions.write_shard, param)
    return ShardedTensor(read, part_numel, 0, shape, dtype, device, partitions.group_of(param), write)


def current_part_of(param: torch.Tensor) -> ShardedTensor:
    """Return the shard, to be read from the gathered copy while there is one. That copy may have been edited."""
    stored = shard_of(param)

    def read() -> torch.Tensor:
        is_whole = partitions.is_gathered(param) and partitions.has_its_shape(param) and gathers_exactly(param)
        return stored.own_part_of(param.data) if is_whole and param.dtype == stored.dtype else stored.read()

    return dataclasses.replace(stored, read=read)


def gathers_exactly(param: torch.Tensor) -> bool:
    """Return whether a copy that DeepSpeed gathered by itself is as good as the shards, and so safe to write back."""
    doubts = (partitions.is_gathered_inexactly, partitions.is_transposed, partitions.may_still_be_arriving)
    return not any(doubt(param) for doubt in doubts)


def finish_prefetches(params: Iterable[torch.Tensor], modules: Iterable[nn.Module], timeout: float) -> None:
    """Wait for prefetches, which would deliver old values after a write. With gloo, waiting for one blocks."""
    registries = partitions.prefetch_registries(modules)
    in_flight = [param for param in params if partitions.is_partitioned(param) and partitions.is_in_flight(param)]

    def finish() -> None:
        for param in in_flight:
            partitions.finish_prefetch(param, registries)

    if in_flight:
        complaint = "A prefetch did not arrive: the ranks are out of step. Nothing was changed."
        streams.task(finish).result_within(timeout, complaint)


def repartition(param: Any, *, write: bool) -> None:
    """Release a parameter's gathered copy. In write mode this rank's shard is first updated from it."""
    partitions.forget_users(param)
    if partitions.is_gathered(param):
        write = write and partitions.has_its_shape(param)
        if write and nvme.is_on_disk(param):  # DeepSpeed would write to a buffer that the shard may no longer have.
            partitions.set_shard(param, nvme.read_shard(param))
        is_simple = (
            partitions.is_in_memory(param)
            and partitions.secondary_shard(param) is None
            and not partitions.is_transposed(param)
        )
        # DeepSpeed's way is several times as slow, and asks the process group, which may be gone, for its rank.
        if not is_simple and distributed.is_alive(partitions.group_of(param)):
            param.partition(has_been_updated=write)
        elif write and partitions.is_in_memory(param):
            stored = shard_of(param)
            stored.own_elements().copy_(stored.own_part_of(param.data))
        if param.is_cuda:  # It was gathered on another stream.
            param.data.record_stream(torch.cuda.current_stream())
    partitions.drop_gathered_copy(param)


def overwrite(param: torch.Tensor, whole: torch.Tensor) -> None:
    """Give this rank's shards their parts of a whole tensor."""
    stored = shard_of(param)
    partitions.write_shard(param, stored.own_part_of(whole).to(stored.dtype))
    partitions.write_secondary_shard(param, whole)
    if not partitions.shard(param).is_inference():
        torch.autograd.graph.increment_version(partitions.shard(param))


def replace_shard(param: torch.Tensor, values: torch.Tensor) -> None:
    """Give a resting parameter a new shard in memory, perhaps of another dtype."""
    partitions.set_shard(param, values)
    param.data = param.data.new_empty(0, dtype=values.dtype)


def adapt_shards(params: Sequence[torch.Tensor], packed: Container[torch.Tensor], config: DeepSpeedConfig) -> None:
    """Give resting shards the dtype and device that an engine with this configuration takes for granted."""
    offload = config.zero_config.offload_param
    offloaded = offload is not None and offload.device != "none"
    dtype = anatomy.training_dtype(config)
    floating = [
        param
        for param in params
        if param.is_floating_point() and not partitions.is_quantized(param) and param not in packed
    ]
    # In a mix that includes the training dtype, the others were kept in fp32 on purpose.
    if dtype is not None and all(param.dtype != dtype for param in floating):
        for param in floating:
            replace_shard(param, partitions.read_shard(param).to(dtype))
    for param in params:
        if nvme.is_on_disk(param) and not (offloaded and offload.device == "nvme"):
            replace_shard(param, partitions.read_shard(param))
    if not offloaded:
        device = accelerator.device()
        copying.move([each for each in map(partitions.shard, params) if each.device != device], device)


def matches_its_shard(param: torch.Tensor) -> bool:
    """Return whether neither a gathered parameter nor this rank's shard of it has changed since the gather."""
    if not partitions.is_in_memory(param) or partitions.is_transposed(param) or not partitions.has_its_shape(param):
        return False
    stored = shard_of(param)
    gathered = stored.own_part_of(param.data)
    return torch.equal(gathered, stored.own_elements().to(gathered))
