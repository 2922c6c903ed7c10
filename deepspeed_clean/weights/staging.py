"""New values for a running model. They are first copied aside, so that writing them depends on nothing else."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .._compat import HOST, fp8, partitions, pytorch
from ..distributed import streams
from ..engine import listing
from ..engine.listing import Weight
from ..engine.view import Engine, modules_in
from ..errors import OptionError
from ..memory import pages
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
        self._timeout, self._rounds_masters, self.nbytes = timeout, rounds_masters, 0
        self._gathered: dict[torch.Tensor, torch.Tensor | None] = {}  # For each sharded one, a new gathered copy.
        self._writes: dict[Weight, list[tuple[Callable[[torch.Tensor], object], torch.Tensor]]] = {}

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
        writes: list[tuple[Any, torch.Tensor]] = []
        if is_sharded:
            shard = zero3.shard_of(tensor)
            writes.append((shard.write, _copy(weight, shard.own_part_of(values), tensor.dtype)))
        if not is_sharded:
            writes.append((functools.partial(_overwrite, tensor), _copy(weight, values, tensor.dtype)))
        elif tensor not in self._gathered:
            self._gathered[tensor] = _copy(weight, values, tensor.dtype) if partitions.is_gathered(tensor) else None
        for master in (found[tensor] for found in self._masters if tensor in found):
            # No wider than the source: writing widens it.
            dtype = tensor.dtype if self._rounds_masters or whole.dtype == tensor.dtype else master.dtype
            writes.append((master.write, _copy(weight, master.own_part_of(values), dtype)))
        self.nbytes += sum(values.nbytes for _, values in writes)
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
                _overwrite(param, whole)
            elif partitions.is_gathered(param):
                zero3.repartition(param, write=False)
        for param in filter(partitions.is_partitioned, self._params):
            partitions.drop_secondary_shard(
                param
            )  # Of all: DeepSpeed takes the first of a batch to speak for the rest.
        listing.note_writing([*self._params, *pytorch.buffers_of(self._modules)])
        streams.Synchronization().ends_within(self._timeout)  # DeepSpeed gathers on another stream.


def _overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    target = fp8.values_of(tensor).data
    is_expanded = any(size > 1 and not step for size, step in zip(target.shape, target.stride(), strict=True))
    if is_expanded or pages.is_read_only(target.untyped_storage()):
        tensor.data = values.to(target.device, copy=True)
    else:
        with torch.inference_mode(target.is_inference()):
            target.copy_(values)


def _copy(weight: Weight, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    converted = listing.cast_values(weight.name, values, dtype)
    return converted.to(HOST, copy=converted is values, memory_format=torch.contiguous_format).contiguous()


def _are_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
