"""New values for a running model. They are first copied aside, so that writing them depends on nothing else."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .._compat import HOST, accelerator, fp8, partitions, pytorch
from ..distributed import streams
from ..engine import listing
from ..engine.listing import Weight
from ..engine.view import Engine, modules_in
from ..errors import OptionError
from ..memory import available, pages, parked
from ..memory.copying import Copier
from ..shards import masters, zero3
from ..shards.sharded import ShardedTensor
from . import splits


class Staging:
    """What this rank needs of each new weight: for the parameter or its shard, its gathered copy and its masters."""

    def __init__(self, model: nn.Module, engines: Sequence[Engine], timeout: float, *, rounds_masters: bool) -> None:
        """With `rounds_masters`, a master weight gets the value of the 16-bit one, as in a new engine."""
        self._params = [*model.parameters(), *(param for each in engines for param in each.params)]
        self._modules = [module for root in (model, *(each.model for each in engines)) for module in modules_in(root)]
        self._masters: list[Mapping[Any, ShardedTensor]] = [masters.copies_in(engine.raw) for engine in engines]
        self._timeout, self._rounds_masters = timeout, rounds_masters
        self.nbytes = 0  # On the host.
        self._gathered: dict[torch.Tensor, torch.Tensor | None] = {}  # For each sharded one, a new gathered copy.
        self._writes: dict[Weight, list[tuple[Callable[[torch.Tensor], object], torch.Tensor]]] = {}
        # The source may need the rest. During a sleep the GPU is someone else's.
        self._room_on_gpu = 0 if parked.slots() else available.on_device(accelerator.device()) // 2
        self.copier = Copier()  # The caller closes it.

    def close(self) -> None:
        """Free what has been staged. The writes refer to this object, so it would otherwise await a collection."""
        self._writes.clear()
        self._gathered.clear()

    def finish_prefetches(self) -> None:
        zero3.finish_prefetches(self._params, self._modules, self._timeout)

    def add(self, weight: Weight, whole: torch.Tensor) -> bool:
        """Stage a weight, and read no more of `whole` than is needed.

        Return False if it has had other values before.
        """
        if (tensor := weight.tensor) is None:
            return True
        is_sharded = partitions.is_partitioned(tensor)
        if not pytorch.is_ordinary(fp8.values_of(tensor)) or (is_sharded and partitions.is_quantized(tensor)):
            raise OptionError(f"{weight.name!r} is quantized by torchao or ZeRO++, and cannot be written in place.")
        values = splits.own_part(weight, whole.detach())
        if is_sharded and tensor not in self._gathered:
            whole_copy = self._copy(weight, values, tensor.dtype) if partitions.is_gathered(tensor) else None
            self._gathered[tensor] = whole_copy
        own = zero3.shard_of(tensor).own_part_of(values) if is_sharded else values
        staged = self._copy(weight, own, tensor.dtype, partitions.stored(tensor).device)
        writes: list[tuple[Any, torch.Tensor]] = [
            (functools.partial(self._write_shard if is_sharded else self._overwrite, tensor), staged)
        ]
        for master in (found[tensor] for found in self._masters if tensor in found):
            if self._rounds_masters or whole.dtype == tensor.dtype:
                own = staged if is_sharded else master.own_part_of(staged)  # A view, which only the comparison reads.
                writes.append((functools.partial(_widen, tensor, master), own))
            else:
                writes.append((master.write, self._copy(weight, master.own_part_of(values), master.dtype)))
        earlier = self._writes.setdefault(weight, writes)
        return earlier is writes or all(_are_same(old[1], new[1]) for old, new in zip(earlier, writes, strict=True))

    def write(self) -> None:
        """Write what has been staged. It can be repeated."""
        for weight, writes in self._writes.items():
            for write, values in writes:
                write(values)
            if isinstance(weight.tensor, nn.Parameter) and not weight.tensor.is_inference():
                # As after `load_state_dict`, a backward pass through the old weights' graph now raises.
                torch.autograd.graph.increment_version(weight.tensor)
        for param, whole in self._gathered.items():  # Reading the source may have gathered or released some.
            if whole is not None and partitions.is_gathered(param) and partitions.has_its_shape(param):
                self._overwrite(param, whole)
            elif partitions.is_gathered(param):
                zero3.repartition(param, write=False)
        for param in filter(partitions.is_partitioned, self._params):
            partitions.drop_secondary_shard(
                param
            )  # Of all: DeepSpeed takes the first of a batch to speak for the rest.
        listing.note_writing([*self._params, *pytorch.buffers_of(self._modules)])
        streams.Synchronization().ends_within(self._timeout)  # DeepSpeed gathers on another stream.

    def _write_shard(self, param: torch.Tensor, values: torch.Tensor) -> None:
        if partitions.is_in_memory(param):
            self._fill(zero3.shard_of(param).own_elements(), values)
        else:
            partitions.write_shard(param, values)

    def _overwrite(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        target = fp8.values_of(tensor).data
        is_expanded = any(size > 1 and not step for size, step in zip(target.shape, target.stride(), strict=True))
        if is_expanded or pages.is_read_only(target.untyped_storage()):
            tensor.data = values.to(target.device, copy=True)
        elif target.is_inference():
            with torch.inference_mode():
                target.copy_(values)
        else:
            self._fill(target, values)

    def _copy(
        self, weight: Weight, values: torch.Tensor, dtype: torch.dtype, near: torch.device = HOST
    ) -> torch.Tensor:
        """Copy values aside: onto the GPU that they are meant for while it has ample room, or else to the host."""
        converted = listing.cast_values(weight.name, values, dtype)
        if near.type == "cuda" and converted.nbytes <= self._room_on_gpu:
            self._room_on_gpu -= converted.nbytes
            with contextlib.suppress(torch.cuda.OutOfMemoryError):
                return self._fill(converted.new_empty(converted.shape, device=near), converted)
        self.nbytes += converted.nbytes
        if converted is not values and converted.is_cpu:
            return converted.contiguous()
        return self._fill(converted.new_empty(converted.shape, device=HOST), converted)

    def _fill(self, target: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        (filled,) = self.copier.copy([(target, values)])
        return filled


def _widen(param: torch.Tensor, master: ShardedTensor, _: torch.Tensor) -> None:
    """Fill master weights from the model, which has just been written. So the values cross the link only once."""
    assert master.write is not None
    if partitions.is_partitioned(param):
        master.write(zero3.shard_of(param).own_elements())
    else:
        master.write(master.own_part_of(fp8.values_of(param).data))


def _are_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    second = second.to(first.device)
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
