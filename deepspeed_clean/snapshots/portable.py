"""This rank's share of an engine's state, by the names of the parameters. It refers to nothing of the engine's."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist
from torch import nn

from .._compat import HOST, fp8, partitions, passes, pytorch
from .._compat.engine.progress import Progress
from ..distributed import hosts
from ..engine import extra_state, listing
from ..engine.generators import Generators
from ..engine.listing import Weight
from ..engine.view import Engine
from ..errors import OptionError
from ..memory import copying, host_buffer
from ..shards import masters, optimizer_state, zero3
from ..shards.sharded import ShardedTensor
from . import storages
from .schedules import Schedule


@dataclass
class Share:
    """A copy of this rank's elements of a tensor. It outlasts the process group among which they were divided."""

    layout: ShardedTensor  # Without its group, and it reads nothing.
    is_divided: bool
    values: torch.Tensor = field(init=False)

    def sharded(self) -> ShardedTensor:
        return replace(self.layout, read=self.values.detach, group=dist.group.WORLD if self.is_divided else None)


@dataclass
class SavedWeight:
    description: Weight  # Without its tensor.
    values: Share | None  # The master weights, if there are any. None: it is frozen, and was left out.
    is_trained: bool = False  # An optimizer has it, though it may have been frozen since.
    is_frozen: bool = False
    moments: dict[str, Share] = field(default_factory=dict)
    counts: dict[str, object] = field(default_factory=dict)  # The optimizer's state for the whole tensor.

    @property
    def has_been_trained(self) -> bool:
        return self.is_trained and (not self.is_frozen or bool(self.moments or self.counts))


def weights_of(engine: Engine) -> dict[str, Weight]:
    """Return the weights by name, without extra state. Raise if the optimizer has a parameter that has no name."""
    weights = listing.of(listing.unwrapped(engine.model))
    if not {weight.tensor for weight in weights}.issuperset(engine.stepped_params):
        raise OptionError("The optimizer has a parameter that is no part of the model, and so has no name.")
    return {weight.name: weight for weight in weights if not weight.name.endswith(extra_state.KEY)}


def unlisted_buffers(engine: Engine, weights: dict[str, Weight]) -> dict[str, torch.Tensor]:
    """Return the buffers that a `state_dict` leaves out."""
    model, listed = listing.unwrapped(engine.model), {weight.tensor for weight in weights.values()}
    plain = listing.namer(model)
    return {plain(name): buffer for name, buffer in model.named_buffers() if buffer not in listed}


def names_by_group(engine: Engine, weights: dict[str, Weight]) -> list[frozenset[str]]:
    names = {weight.tensor: name for name, weight in weights.items()}
    groups = engine.raw.optimizer.param_groups if engine.trains else []
    found = [set[str]() for _ in groups]
    for stepped in optimizer_state.stepped_in(engine.raw):
        index = next(n for n, group in enumerate(stepped.optimizer.param_groups) if group is stepped.group)
        found[index].update(names[param] for param in stepped.part.params)
    return list(map(frozenset, found))


def optimizer_kind(engine: Engine) -> str | None:
    """Return a name that the implementations of one optimizer share."""
    for stepped in optimizer_state.stepped_in(engine.raw):
        return (
            "Adam"
            if passes.is_adam(stepped.optimizer)
            else type(stepped.optimizer).__name__.removeprefix("DeepSpeedCPU").removeprefix("Fused")
        )
    return None


def stored(weight: Weight) -> ShardedTensor:
    """Return a weight where it rests: in its shards, or whole on each rank."""
    assert weight.tensor is not None
    tensor = fp8.values_of(weight.tensor)
    if not pytorch.is_ordinary(tensor) or (partitions.is_partitioned(tensor) and not partitions.is_in_memory(tensor)):
        raise OptionError(
            f"{weight.name!r} is quantized by torchao or ZeRO++. Take the snapshot with trainable_only=True."
        )
    return zero3.shard_of(weight.tensor) if partitions.is_partitioned(weight.tensor) else whole(tensor.data)


def whole(tensor: torch.Tensor) -> ShardedTensor:
    return ShardedTensor(tensor.flatten, tensor.numel(), 0, tensor.shape, tensor.dtype, tensor.device, None)


def check_division(tensor: ShardedTensor) -> ShardedTensor:
    if tensor.ranks not in (1, hosts.world_size()):
        raise OptionError("A portable snapshot needs state that is divided among all ranks, which MiCS's is not.")
    return tensor


class PortableState:
    def __init__(self, engine: Engine, *, to_host: bool, trainable_only: bool) -> None:
        weights, precise = weights_of(engine), masters.copies_in(engine.raw)
        self.place = hosts.rank(), hosts.world_size()
        self.optimizer, self.weights = optimizer_kind(engine), dict[str, SavedWeight]()
        sources: list[tuple[Share, ShardedTensor]] = []

        def share_of(source: ShardedTensor) -> Share:
            share = Share(replace(check_division(source), read=_nothing, write=None, group=None), source.ranks > 1)
            sources.append((share, source))
            return share

        by_param: dict[torch.Tensor | None, SavedWeight] = {}
        for name, weight in weights.items():
            param = weight.tensor
            values: Share | None
            if isinstance(param, nn.Parameter) and param in precise:
                values = share_of(masters.with_edits(param, precise[param]))
            else:
                is_left_out = trainable_only and (
                    weight.is_packed or (weight.kind == "parameter" and not _is_trainable(param))
                )
                values = None if is_left_out else share_of(stored(weight))
            self.weights[name] = by_param[param] = SavedWeight(replace(weight, tensor=None), values)
        for stepped in optimizer_state.stepped_in(engine.raw):
            _note_state(stepped, by_param, share_of)
        self.buffers = {name: share_of(whole(each)) for name, each in unlisted_buffers(engine, weights).items()}
        self.nbytes = _fill(sources, to_host)

        holders = extra_state.holders(listing.unwrapped(engine.model))
        self.extra_states = {name: extra_state.copy_of(module.get_extra_state()) for name, module in holders.items()}
        self.schedule, self.progress = Schedule(engine, names_by_group(engine, weights)), Progress(engine.raw)
        self.generators = Generators()


def _nothing() -> torch.Tensor:
    raise AssertionError("A share's layout has no values.")


def _is_trainable(param: torch.Tensor | None) -> bool:
    return param is not None and param.requires_grad


def _note_state(
    stepped: optimizer_state.SteppedTensor,
    saved: dict[torch.Tensor | None, SavedWeight],
    share_of: Callable[[ShardedTensor], Share],
) -> None:
    for param in stepped.part.params:
        saved[param].is_trained, saved[param].is_frozen = True, not param.requires_grad
    for key, value in stepped.state.items():
        if isinstance(value, torch.Tensor) and stepped.is_per_element(key, value):
            for param, moment in stepped.divide(value).items():
                saved[param].moments[key] = share_of(moment)
        elif value is None or isinstance(value, int | float) or (isinstance(value, torch.Tensor) and not value.dim()):
            for param in stepped.part.params:
                saved[param].counts[key] = copy.deepcopy(value)
        else:
            raise OptionError(
                f"{type(stepped.optimizer).__name__} keeps {key!r} for blocks of elements, which another engine would "
                "divide in other places. Use a snapshot that is not portable, or a checkpoint."
            )


def _fill(sources: list[tuple[Share, ShardedTensor]], to_host: bool) -> int:
    """Copy this rank's elements, and return how many bytes they take."""
    sizes = [len(source.span(source.rank)) * source.dtype.itemsize for _, source in sources]
    places = [HOST if to_host else source.device or HOST for _, source in sources]
    storages.check_room(zip(places, sizes, strict=True))
    slots = iter(host_buffer.allocate_slots([size or 1 for size in sizes]) if to_host else ())

    def pairs() -> Iterator[copying.Pair]:
        for (share, source), place, size in zip(sources, places, sizes, strict=True):
            memory = next(slots) if to_host else torch.empty(size, dtype=torch.uint8, device=place)
            share.values = memory[:size].view(source.dtype) if size else memory.new_empty(0, dtype=source.dtype)
            yield share.values, source.own_elements()

    copying.copy(pairs())
    return sum(sizes)
