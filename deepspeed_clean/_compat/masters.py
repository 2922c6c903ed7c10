"""Where each of DeepSpeed's optimizer wrappers keeps the master weights."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from . import engines, nvme, partitions
from .spread import Spread

Masters = Iterator[tuple[nn.Parameter, Spread]]


def of(engine: Any) -> dict[nn.Parameter, Spread]:
    """The master copy of each 16-bit parameter that the engine trains."""
    wrapper = engines.wrapper_of(engine)
    if wrapper.get("zenflow"):  # It updates some columns in 16 bits only, so its fp32 copy is never the whole truth.
        return {}
    layout = next((layout for name, layout in _LAYOUTS.items() if name in wrapper), None)
    return {param: master for param, master in (layout(wrapper) if layout else ()) if param.element_size() == 2}


def _spread(part: torch.Tensor, offset: int, shape: torch.Size, group: Any) -> Spread:
    # Unlike `part`, its `data` does not keep the gradient buffer alive.
    flat = part.data.view(-1)
    start = offset - (group.rank() if group else 0) * len(flat)
    values = flat[max(start, 0) : max(start + shape.numel(), 0)]
    return Spread(values.detach, len(flat), offset, shape, values.dtype, values.device, group)


def _flat(params: Sequence[Any], part: torch.Tensor, group: Any, offsets: Iterable[int] | None = None) -> Masters:
    if any(map(partitions.is_partitioned, params)):  # A later ZeRO-3 engine has taken them over.
        return
    offsets = offsets or accumulate((param.numel() for param in params), initial=0)
    for param, offset in zip(params, offsets, strict=False):
        yield param, _spread(part, offset, param.shape, group)


def _zero3(wrapper: dict[str, Any]) -> Masters:
    for params, flat in zip(wrapper["fp16_groups"], wrapper["fp32_partitioned_groups_flat"], strict=False):
        if not all(map(partitions.is_partitioned, params)):  # They have been made whole since.
            continue
        start = 0
        read: Callable[[], torch.Tensor]
        for param in params:
            shard = partitions.spread(param)
            if flat.numel():
                values = flat.data[start : start + shard.part_numel]
                # With NVMe offload this is a swap buffer, which will be freed: the values must be copied.
                read = values.clone if wrapper.get("swap_optimizer") else values.detach
            else:
                read = partial(nvme.read_file, nvme.master_file(wrapper, flat), flat.dtype, start, shard.part_numel)
            device = None if wrapper.get("swap_optimizer") else flat.device
            yield param, replace(shard, read=read, dtype=flat.dtype, device=device)
            start += shard.part_numel


def _zero12(wrapper: dict[str, Any]) -> Masters:
    # `_hp_mapping` is no guide: it ignores the order that `round_robin_gradients` gives the flat buffer.
    offsets = wrapper.get("round_robin_bit16_offsets")
    for index, part in enumerate(wrapper["single_partition_of_fp32_groups"]):
        group = wrapper["real_dp_process_group"][index] or dist.group.WORLD
        yield from _flat(wrapper["round_robin_bit16_groups"][index], part, group, offsets and offsets[index])


def _bf16(wrapper: dict[str, Any]) -> Masters:
    for index, part in enumerate(wrapper["fp32_groups_flat_partition"]):
        group = wrapper["real_dp_process_group"][index] or dist.group.WORLD
        yield from _flat(wrapper["bf16_groups"][index], part, group)


def _fused(wrapper: dict[str, Any]) -> Masters:
    for params, flat in zip(wrapper["fp16_groups"], wrapper["fp32_groups_flat"], strict=False):
        yield from _flat(params, flat, None)


def _unfused(wrapper: dict[str, Any]) -> Masters:
    for params, copies in zip(wrapper["fp16_groups"], wrapper["fp32_groups"], strict=False):
        for param, copy in zip(params, copies, strict=True):
            yield from _flat([param], copy.data.contiguous(), None)


_LAYOUTS = {
    "fp32_partitioned_groups_flat": _zero3,
    "single_partition_of_fp32_groups": _zero12,
    "fp32_groups_flat_partition": _bf16,
    "fp32_groups_flat": _fused,
    "fp32_groups": _unfused,
}
MASTER_NAMES = tuple(_LAYOUTS)
