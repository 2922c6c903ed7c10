"""The optimizer's fp32 master weights, parameter by parameter."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from torch import nn

from .._compat import accelerator, anatomy, fp8, nvme, optimizers, partitions
from . import pending, zero3
from .sharded import ShardedTensor

_ELEMENTS_AT_ONCE = 2**20


def of(engine: DeepSpeedEngine) -> dict[nn.Parameter, ShardedTensor]:
    """Return the master copy of each 16-bit parameter that the engine trains."""
    return {param: master for param, master in copies_in(engine).items() if param.element_size() == 2}


def copies_in(engine: DeepSpeedEngine) -> dict[nn.Parameter, ShardedTensor]:
    """Return what the optimizer steps in place of each parameter. ZeRO makes such a copy of fp32 parameters too."""
    wrapper = anatomy.wrapper_of(engine)
    return dict(pair for part in optimizers.master_parts(wrapper) for pair in divide(wrapper, part))


def divide(
    wrapper: anatomy.WrapperAttributes, part: optimizers.MasterPart
) -> Iterator[tuple[nn.Parameter, ShardedTensor]]:
    """Yield each parameter's elements of a part."""
    return _in_row_of_shards(wrapper, part) if optimizers.has_zero3_layout(wrapper) else _in_flat_buffer(part)


def _in_flat_buffer(part: optimizers.MasterPart) -> Iterator[tuple[nn.Parameter, ShardedTensor]]:
    if any(map(partitions.is_partitioned, part.params)):  # A later ZeRO-3 engine has taken them over.
        return
    flat = part.flat.data.reshape(-1)  # Unlike the part itself, its `data` does not keep the gradient buffer alive.
    offsets = part.offsets or accumulate((param.numel() for param in part.params), initial=0)
    for param, offset in zip(part.params, offsets, strict=False):
        start = offset - (part.group.rank() if part.group else 0) * len(flat)
        values = flat[max(start, 0) : max(start + param.numel(), 0)]
        write = partial(_overwrite, values if part.flat.is_contiguous() else part.flat.data)
        yield (
            param,
            ShardedTensor(values.detach, len(flat), offset, param.shape, flat.dtype, flat.device, part.group, write),
        )


def _overwrite(target: torch.Tensor, values: torch.Tensor) -> None:
    target.copy_(values.view(target.shape))


def _in_row_of_shards(
    wrapper: anatomy.WrapperAttributes, part: optimizers.MasterPart
) -> Iterator[tuple[nn.Parameter, ShardedTensor]]:
    if not all(map(partitions.is_partitioned, part.params)):  # They have been made whole since.
        return
    flat, start, is_swapped = part.flat, 0, optimizers.is_swapped(wrapper)
    read: Callable[[], torch.Tensor]
    for param in part.params:
        shard = zero3.shard_of(param)
        values = flat.data[start : start + shard.part_numel]
        if flat.numel():
            read = values.clone if is_swapped else values.detach  # A swap buffer will be used again, or freed.
        else:
            read = partial(nvme.read_file, nvme.master_file(wrapper, flat), flat.dtype, start, shard.part_numel)
        write = (
            partial(nvme.write_master, wrapper, flat, start)
            if is_swapped
            else values[: len(shard.span(shard.rank))].copy_
        )
        yield (
            param,
            replace(shard, read=read, write=write, dtype=flat.dtype, device=None if is_swapped else flat.device),
        )
        start += shard.part_numel


def owned(master: ShardedTensor) -> ShardedTensor:
    """Return the same weights, in memory that outlives the optimizer."""
    values = master.read()
    values = values.clone() if accelerator.is_natively_pinned(values) else values
    return replace(master, read=values.detach, write=None, device=values.device)


def take_edits(params: Iterable[nn.Parameter]) -> None:
    """Take the model's weight wherever a master weight does not round to it.

    DeepSpeed copies masters to the model, never back. So an edit since the last step, or a later engine's
    training, exists only in 16 bits, and handing back the master would undo it.
    """
    for param in params:
        if (master := pending.master_of(param)) is None:
            continue
        if partitions.is_partitioned(param):
            current = zero3.shard_of(param).own_elements()
        else:
            current = master.own_part_of(param.data)
        _take_edits(master.own_elements(), current)


def edited(param: nn.Parameter, master: ShardedTensor) -> torch.Tensor | None:
    """Return this rank's master weights with the model's edits, or None if there are none."""
    if partitions.is_partitioned(param):
        current = zero3.shard_of(param).own_elements()
    else:
        current = master.own_part_of(fp8.values_of(param).data)
    values = master.own_elements()
    chunks = zip(values.split(_ELEMENTS_AT_ONCE), current.split(_ELEMENTS_AT_ONCE), strict=True)
    if all(torch.equal(precise.to(rounded.dtype), rounded.to(precise.device)) for precise, rounded in chunks):
        return None
    return _take_edits(values.clone(), current)


def spans_in(part: optimizers.MasterPart) -> Iterator[tuple[nn.Parameter, range]]:
    """Yield where each parameter lies in this rank's part of the master weights. Some lie on other ranks."""
    sizes = [
        partitions.extent(param)[0] if partitions.is_partitioned(param) else param.numel() for param in part.params
    ]
    length = part.flat.numel()
    first = part.group.rank() * length if part.group else 0
    for param, size, offset in zip(part.params, sizes, part.offsets or accumulate(sizes, initial=0), strict=False):
        yield param, range(min(max(offset - first, 0), length), min(max(offset + size - first, 0), length))


def with_edits(param: nn.Parameter, master: ShardedTensor) -> ShardedTensor:
    """Return master weights with the model's edits, as after `take_edits`, copied anew at each read."""

    def read() -> torch.Tensor:
        if partitions.is_partitioned(param):
            current = zero3.current_part_of(param).own_elements()
        else:
            current = master.own_part_of(fp8.values_of(param).data)
        return _take_edits(master.own_elements().clone(), current)

    return replace(master, read=read, write=None)


def _take_edits(master: torch.Tensor, current: torch.Tensor) -> torch.Tensor:
    for precise, rounded in zip(master.split(_ELEMENTS_AT_ONCE), current.split(_ELEMENTS_AT_ONCE), strict=True):
        rounded = rounded.to(precise.device)
        changed = precise.to(rounded.dtype) != rounded
        if changed.any():
            precise[changed] = rounded[changed].to(precise.dtype)
    return master
