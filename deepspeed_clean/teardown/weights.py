"""Putting the weights where the caller asked for them."""

import torch

from .._compat import accelerator, parameters, partitions
from .._compat.accelerator import HOST
from ..memory import packing, room
from . import fit, guards, pending, progress, recover
from .preflight import Plan
from .target import Target


def place(target: Target, plan: Plan, ceiling: int) -> None:
    """Needs the ranks of the plan's meeting. Device use stays under `ceiling` unless the result itself is larger."""
    if plan.placement == "sharded":
        _keep_shards(target, plan)
        return
    if plan.placement != "discard":
        recover.make_whole(target, plan)
    if plan.destination is None:
        _discard(target)
    else:
        _move(target, plan, plan.destination, ceiling)


def kept(target: Target) -> list[torch.Tensor]:
    """The tensors in which the target's weights are now."""
    return [*(partitions.shard(p) if partitions.is_partitioned(p) else p for p in target.params), *target.buffers]


def _is_borrowed(tensor: torch.Tensor) -> bool:
    """Whether the tensor keeps more alive than itself, or keeps memory pinned."""
    return tensor.untyped_storage().nbytes() > tensor.nbytes or accelerator.is_pinned(tensor)


def _move(target: Target, plan: Plan, destination: torch.device, ceiling: int) -> None:
    tensors = [tensor for tensor in kept(target) if not tensor.is_meta]
    elsewhere = [tensor for tensor in tensors if tensor.device != destination and not plan.stays]
    views = [t for t in tensors if t.device == destination and pending.is_marked(t) and _is_borrowed(t)]
    if not packing.separate(views, destination, ceiling):
        plan.notes.append("There was no room to copy the weights out of DeepSpeed's flat buffer; they still view it.")
    if destination != HOST:
        accelerator.empty_cache()
    with progress.bar("Moving weights", sum(tensor.nbytes for tensor in elsewhere), plan.meeting.rank) as bar:
        packing.move(elsewhere, destination, bar.update)
    if plan.master:
        _widen(tensors)
    for param in target.params:
        if pending.is_marked(param) and param.dim() == 2:  # ZenFlow keeps matrices transposed.
            param.data = param.data.contiguous()
        parameters.strip_shard(param)
        pending.clear(param)


def _widen(tensors: list[torch.Tensor]) -> None:
    """What has no master copy becomes fp32 too, or the model could not run."""
    for tensor in filter(fit.is_16_bit, tensors):
        tensor.data = tensor.data.float()


def _keep_shards(target: Target, plan: Plan) -> None:
    partitioned = target.partitioned
    for param in partitioned:
        partitions.cut_from_base(param)
    if plan.master:
        recover.update_masters(partitioned)
        for param in filter(fit.is_16_bit, partitioned):
            source = pending.master_of(param) or partitions.spread(param)
            partitions.replace_shard(param, source.read().float())
        _widen(kept(target))
    pinned = [shard for shard in map(partitions.shard, partitioned) if accelerator.is_pinned(shard)]
    if sum(shard.nbytes for shard in pinned) <= room.for_this_rank():
        packing.move(pinned, HOST)
    else:
        plan.notes.append("There was no room to copy the shards out of pinned memory.")
    for param in target.params:
        pending.clear(param)


def _discard(target: Target) -> None:
    for module in target.modules:
        guards.forbid_discarded(module)
    for param in target.params:
        parameters.strip_shard(param)
        pending.clear(param)
    for tensor in (*target.params, *target.buffers):
        if not tensor.is_meta:
            tensor.data = tensor.data.new_empty(0, device=HOST)
