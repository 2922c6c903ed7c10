"""Where each of DeepSpeed's optimizer wrappers keeps the master weights."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..model import fp8

MASTER_NAMES = _ZERO3, _ZERO12, _BF16, _FUSED, _UNFUSED = (
    "fp32_partitioned_groups_flat",
    "single_partition_of_fp32_groups",
    "fp32_groups_flat_partition",
    "fp32_groups_flat",
    "fp32_groups",
)


class Part(NamedTuple):
    """This rank's part of the master weights of some parameters."""

    params: Sequence[Any]
    flat: torch.Tensor
    group: Any = None  # Below ZeRO-3, the ranks whose parts make up one flat buffer.
    offsets: Sequence[int] | None = None  # Of each parameter in that buffer. None: they lie back to back.


def has_zero3_layout(wrapper: dict[str, Any]) -> bool:
    """Whether each part is a row of shards."""
    return _ZERO3 in wrapper


def is_swapped(wrapper: dict[str, Any]) -> bool:
    return bool(wrapper.get("swap_optimizer"))


def master_parts(wrapper: dict[str, Any]) -> Iterator[Part]:
    name = next((name for name in MASTER_NAMES if name in wrapper), None)
    if name is None or wrapper.get("zenflow"):  # It updates some columns in 16 bits only, so its copy is not whole.
        return
    if name in (_ZERO3, _FUSED):
        yield from map(Part, wrapper["fp16_groups"], wrapper[name])
    elif name == _UNFUSED:
        for params, copies in zip(wrapper["fp16_groups"], wrapper[name], strict=False):
            yield from (Part([param], fp8.values_of(copy).data) for param, copy in zip(params, copies, strict=True))
    else:
        # `_hp_mapping` is no guide: it ignores the order that `round_robin_gradients` gives the flat buffer.
        groups = wrapper["round_robin_bit16_groups" if name == _ZERO12 else "bf16_groups"]
        offsets = wrapper.get("round_robin_bit16_offsets")
        for index, flat in enumerate(wrapper[name]):
            ranks = wrapper["real_dp_process_group"][index] or dist.group.WORLD
            yield Part(groups[index], flat, ranks, offsets and offsets[index])
