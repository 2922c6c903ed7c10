"""The whole model's weights, where tensor, expert or pipeline parallelism leaves each rank a part."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .._compat import distributed, parallel, partitions, slices
from .._compat.model.slices import Slices, UnrecordedError
from ..distributed import RankAgreement
from ..engine import inventory, listing
from ..engine.listing import OnOneRank, Weight
from ..engine.model import Model
from ..engine.view import modules_in
from ..errors import OptionError
from ..shards.sharded import ShardedTensor


def whole_model(model: Model, timeout: float) -> list[Weight]:
    """Needs every stage of a pipeline, which alone knows its layers. Lists the whole model's weights."""
    inventory.make_readable(model.module, model.current, inventory.WEIGHTS)
    weights, modules = listing.of(model.module), modules_in(model.module)
    kinds = parallel.splits(modules, model.current[-1].raw if model.current else None)
    try:
        if len(kinds) > 1:
            raise UnrecordedError("the two cannot be undone together")
        if kinds == ["pipeline"]:
            weights = _join_stages(model.module, weights, timeout)
        elif kinds == ["tensor"]:
            weights = _widened(weights, slices.of_tensor_parallelism(modules))
        elif kinds == ["expert"]:
            weights = _widened(weights, slices.of_stacked_experts(modules))
            weights = _with_every_expert(model.module, weights)
        if kinds and not any(weight.split for weight in weights):
            raise UnrecordedError("DeepSpeed does not record how")
        if not all(distributed.is_alive(weight.split.group) for weight in weights if weight.split):
            raise UnrecordedError("its process group has been destroyed")
    except UnrecordedError as error:
        raise OptionError(
            f"This model is split by {' and '.join(kinds)} parallelism, and {error}. This rank has only a part of it; "
            "use the engine's save_checkpoint and load_checkpoint."
        ) from None
    return weights


def _widened(weights: list[Weight], found: dict[torch.Tensor, Slices]) -> list[Weight]:
    splits = (found.get(weight.tensor) for weight in weights)  # type: ignore[arg-type]
    return [
        replace(weight, shape=split.whole_shape(weight.shape), split=split) if split else weight
        for weight, split in zip(weights, splits, strict=True)
    ]


def _with_every_expert(model: nn.Module, weights: list[Weight]) -> list[Weight]:
    """List the experts of every rank.

    Experts are numbered across the ranks, as in DeepSpeed's checkpoints and in a model with `ep_size=1`.
    """
    plain = listing.namer(model)
    for path, module in model.named_modules():
        if found := slices.listed_experts(module):
            prefix = f"{plain(path)}.{slices.EXPERT_LIST}."
            inside = [index for index, weight in enumerate(weights) if weight.name.startswith(prefix)]
            first, stop = inside[0], inside[-1] + 1
            weights[first:stop] = _experts(weights[first:stop], prefix, *found)
    return weights


def _experts(own: list[Weight], prefix: str, group: dist.ProcessGroup, count: int) -> Iterator[Weight]:
    for rank in range(group.size()):
        for weight in own:
            parts = (name.removeprefix(prefix).partition(".") for name in weight.names)
            names = tuple(f"{prefix}{rank * count + int(number)}.{rest}" for number, _, rest in parts)
            tensor = weight.tensor if rank == group.rank() else None
            yield replace(weight, names=names, tensor=tensor, split=OnOneRank(group, rank))


def _join_stages(model: nn.Module, own: list[Weight], timeout: float) -> list[Weight]:
    """List the weights of every stage.

    A tied weight is on several stages under one name. It is read from the first of them, and written on each.
    """
    group, untied = slices.pipeline_group(model), slices.untied_in_tied_layers(model)
    ranks = dist.get_process_group_ranks(group)
    agreement = RankAgreement(ranks, timeout, "the listing of the pipeline's weights", channel="stages/")
    message = [(w.names, untied.get(w.name), w.shape, str(w.dtype), w.kind, w.is_packed) for w in own]
    stages = agreement.agree("list the weights", message, lambda messages: [messages[rank] for rank in ranks])
    found: dict[str, Weight] = {}
    for stage, entries in enumerate(stages):
        for index, (names, other_name, shape, dtype, kind, is_packed) in enumerate(entries):
            names = (other_name,) if other_name and names[0] in found else tuple(names)
            dtype = getattr(torch, dtype.removeprefix("torch."))
            found.setdefault(
                names[0], Weight(names, torch.Size(shape), dtype, kind, is_packed, None, OnOneRank(group, stage))
            )
            if stage == group.rank():
                found[names[0]] = replace(found[names[0]], tensor=own[index].tensor)
    return list(found.values())


def pieces_of(weight: Weight, own: torch.Tensor | None, dtype: torch.dtype) -> list[ShardedTensor]:
    """Return what to gather for a split weight, given this rank's part. Each piece is all on one rank."""

    def piece(owner: int, shape: torch.Size, values: Any) -> ShardedTensor:
        numel = shape.numel()
        return ShardedTensor(lambda: values.reshape(-1).to(dtype), numel, owner * numel, shape, dtype, None, group)

    split = weight.split
    assert split is not None
    group = split.group
    if isinstance(split, OnOneRank):
        return [piece(split.rank, weight.shape, own)]
    assert own is not None
    mine = iter(own.split(split.own_lengths(), split.dim))
    shapes = (each.shape for each in own.new_empty(weight.shape, device="meta").split(split.lengths, split.dim))
    return [
        piece(owner, shape, next(mine) if owner == group.rank() else None)
        for owner, shape in zip(split.owners, shapes, strict=True)
    ]


def joined(weight: Weight, pieces: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat(pieces, weight.split.dim) if isinstance(weight.split, Slices) else pieces[0]


def own_part(weight: Weight, whole: torch.Tensor) -> torch.Tensor:
    """Return what this rank's tensor holds of a whole weight."""
    if not isinstance(split := weight.split, Slices):
        return whole
    pieces = zip(split.owners, whole.split(split.lengths, split.dim), strict=True)
    return torch.cat([piece for owner, piece in pieces if owner == split.group.rank()], split.dim)


def layout_of(weights: Sequence[Weight]) -> list[object]:
    """Return what is the same on the ranks of one model. ZeRO-3's numbers tell two models of one kind apart."""
    numbers = (None if each.split or each.tensor is None else partitions.number_of(each.tensor) for each in weights)
    return [(w.name, w.kind == "derived" or w.shape, w.dtype, n) for w, n in zip(weights, numbers, strict=True)]
