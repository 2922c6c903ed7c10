"""Putting the weights where the caller asked for them."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from .._compat import HOST, accelerator, parameters, partitions, pytorch, quantized
from ..distributed import streams
from ..engine import inventory
from ..engine.inventory import Entry, Inventory
from ..memory import capacity, copying, parked, parking
from ..shards import gather, masters, pending, zero3
from . import discard, packing, recover
from .options import Options
from .preflight import Plan
from .target import Target


def place(target: Target, plan: Plan, ceiling: int) -> None:
    """Needs the ranks of the plan's agreement. Device use stays under `ceiling` unless the result itself is larger."""
    if plan.placement == "sharded":
        _keep_shards(target, plan)
    elif plan.placement == "discard":
        discard.discard(target, plan, discard.other_holders(target), ceiling)
    elif plan.is_stuck and plan.placement == "device":
        plan.notes.append("The weights still view DeepSpeed's flat buffer.")
    else:
        with streams.beside_stuck_work() if plan.is_stuck else contextlib.nullcontext():
            if plan.destination is None:
                holders = discard.other_holders(target)
                recover.make_whole(target, plan, holders.for_other_models, ceiling)
                discard.discard(target, plan, holders, ceiling)
            else:
                recover.make_whole(target, plan, (), ceiling)
                _move(target, plan, plan.destination, ceiling)


def _move(target: Target, plan: Plan, destination: torch.device, ceiling: int) -> None:
    def is_elsewhere(tensor: torch.Tensor) -> bool:
        return tensor.device != destination and not tensor.is_meta and not plan.stays

    _own_buffers(target, lambda buffer: is_elsewhere(buffer) or (plan.master and target.can_widen(buffer)))
    wrappers = [t for t in (*target.params, *target.buffers) if is_elsewhere(t) and not pytorch.is_ordinary(t)]
    target.replace({tensor: pytorch.like(tensor, tensor.to(destination)) for tensor in wrappers})
    tensors = [tensor for tensor in (*target.params, *target.buffers) if not tensor.is_meta]
    elsewhere = list(filter(is_elsewhere, tensors))
    views = [t for t in tensors if t.device == destination and pending.is_marked(t) and packing.is_borrowed(t)]
    if not packing.separate(views, destination, ceiling):
        plan.notes.append("There was no room to copy the weights out of DeepSpeed's flat buffer; they still view it.")
    if destination != HOST:
        accelerator.empty_cache()
    with gather.progress_bar("Moving weights", sum(tensor.nbytes for tensor in elsewhere), plan.agreement.rank) as bar:
        copying.move(elsewhere, destination, bar.update)
    if plan.master:
        _widen(target, tensors)
    for layer in target.quantized_layers:
        quantized.follow_weight(layer)
    for param in target.params:
        if pending.is_marked(param) and param.dim() == 2:  # ZenFlow keeps matrices transposed.
            param.data = param.data.contiguous()
        parameters.strip_shard(param)
        pending.unmark(param)


def _own_buffers(target: Target, will_change: Callable[[torch.Tensor], bool]) -> None:
    """Give the modules buffers of their own.

    A buffer may be the caller's tensor. As in `Module.to`, the module gets another one to move or cast.
    """
    target.replace({buffer: pytorch.like(buffer, buffer.detach()) for buffer in filter(will_change, target.buffers)})


def _widen(target: Target, tensors: list[torch.Tensor]) -> None:
    """Cast to fp32 what has no master copy, or the model could not run."""
    for tensor in filter(target.can_widen, tensors):
        tensor.data = tensor.data.float()


def _keep_shards(target: Target, plan: Plan) -> None:
    partitioned = target.partitioned
    for param in partitioned:
        partitions.cut_from_base(param)
    if plan.master:
        masters.take_edits(partitioned)
        for param in filter(target.can_widen, partitioned):
            source = pending.master_of(param) or zero3.shard_of(param)
            zero3.replace_shard(param, source.read().float())
        _own_buffers(target, target.can_widen)
        _widen(target, [*target.params, *target.buffers])
    pinned = [shard for shard in map(partitions.shard, partitioned) if accelerator.is_pinned(shard)]
    if pinned and not capacity.fits_on_host(sum(shard.nbytes for shard in pinned)):
        plan.notes.append("There was no room to copy the shards out of pinned memory.")
    elif not plan.is_stuck:  # Otherwise a copy from the GPU may still be on its way there.
        copying.move(pinned, HOST)
    for param in target.params:
        pending.unmark(param)


def read_sleeping_weights(target: Target, options: Options) -> int:
    """Make the weights readable. Returns the bytes of them that are away from the device."""
    if not parked.slots():
        return 0
    engines = [facts.engine for facts in target.engines if target.has_whole_engine]
    roles = (*inventory.WEIGHTS, "master_weights") if options.master else inventory.WEIGHTS
    inventory.make_readable(target.model, engines, roles)
    return sum(entry.nbytes for entry, storage in _weight_storages(target) if parked.slot_of(storage))


def _weight_storages(target: Target) -> Iterator[tuple[Entry, torch.UntypedStorage]]:
    return Inventory([target.model]).storages()


def wake_weights(target: Target, plan: Plan) -> None:
    """Wake the weights that have not been copied elsewhere."""
    if parked.slots() and not plan.is_stuck:
        parking.unpark(storage for _, storage in _weight_storages(target))
