"""Dropping a model's weights, without taking any from the caller or from another model."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .. import heap
from .._compat import HOST, anatomy, parameters, partitions, pytorch, quantized
from ..engine.view import modules_in
from ..reports import format_bytes
from ..shards import guards, pending, zero3
from . import packing, recover
from .preflight import Plan
from .target import Target


@dataclass
class Holders:
    held: set[nn.Parameter]  # By anything outside the model.
    for_other_models: set[nn.Parameter]
    shared_layers: set[nn.Module]
    other_modules: list[nn.Module]  # Those outside the model that have one of its parameters as their own.


def other_holders(target: Target) -> Holders:
    """Call it when the engine is empty. The heap is searched only if reference counts hint at another model."""
    held = set(_held_parameters(target))
    if not any(map(partitions.is_partitioned, held)) and not _are_layers_held(target):
        return Holders(held, set(), set(), [])
    layers, others = heap.without_garbage(lambda: _other_models(target), any)
    claimed = set(pytorch.parameters_of([*layers, *others])).intersection(target.params)
    return Holders(held | claimed, claimed, set(layers), others)


def _with_more_references(things: Sequence[object], known: Counter[int]) -> list[Any]:
    """Return the things that have more references than the known ones, and the one from `things`."""
    *counts, baseline = map(sys.getrefcount, [*things, object()])
    return [thing for thing, count in zip(things, counts, strict=True) if count - baseline > known[id(thing)] + 1]


def _held_parameters(target: Target) -> list[nn.Parameter]:
    known = Counter(id(param) for facts in target.engines for each in (facts.params, facts.trained) for param in each)
    known.update(id(param) for facts in target.engines for param in facts.user_attributes)
    known.update(id(param) for module in target.modules for param in module._parameters.values())
    known.update({id(param): parameters.references_from_attributes(param) for param in target.partitioned})
    if not _with_more_references(target.params, known):
        return []
    known.update(map(id, _in_attributes(target.modules)))
    return _with_more_references(target.params, known)


def _in_attributes(modules: list[nn.Module]) -> Iterator[object]:
    """Yield what modules keep in lists beside their slots, as an LSTM does its weights."""
    for value in (value for module in modules for value in vars(module).values()):
        yield from value if type(value) in (list, tuple) else (value,)


def _are_layers_held(target: Target) -> bool:
    known = Counter(id(child) for module in target.modules for child in module._modules.values())
    known.update(id(module) for facts in target.engines for module in (*facts.leaves, *(facts.user_settings or ())))
    known.update(map(id, target.quantized_layers))
    return any(module is not target.model for module in _with_more_references(target.modules, known))


def _other_models(target: Target) -> tuple[list[nn.Module], list[nn.Module]]:
    """Return the layers that are part of another model too, and the modules outside that share a parameter."""
    own, params = set(target.modules), set(target.params)
    layers: list[nn.Module] = []
    others = []
    for module in heap.instances(nn.Module):
        if module in own or anatomy.is_engine(module) or "_modules" not in vars(module) or guards.is_discarded(module):
            continue
        shared = own.intersection(pytorch.children_of(module))
        # A wrapper of the whole model, such as PEFT's or a LightningModule, is not another model.
        if shared and target.model not in modules_in(module):
            layers += (layer for child in shared for layer in modules_in(child) if layer in own)
        if not params.isdisjoint(pytorch.parameters_of([module])):
            others.append(module)
    return layers, others


def discard(target: Target, plan: Plan, holders: Holders, ceiling: int) -> None:
    """Drop the weights. A tensor that others hold keeps its values, and the model's slot gets an empty one."""
    modules = [module for module in target.modules if module not in holders.shared_layers]
    for module in modules:
        guards.forbid_discarded(module)
    kept = {param for param in holders.held if _keeps_its_values(param, plan, holders)}
    _hand_over([param for param in target.params if param in kept], plan, ceiling)
    for module in (*holders.other_modules, *holders.shared_layers):
        guards.update_sharded(module)
    if kept:
        size = format_bytes(sum(partitions.stored(p).nbytes for p in kept))
        plan.notes.append(
            f"{len(kept)} parameters ({size}) keep their values, because something outside the model holds them, such "
            "as another model or the list that was made for the optimizer. They go when that does."
        )

    for layer in target.quantized_layers:
        if layer not in holders.shared_layers:
            quantized.leave_scales_with(layer, kept)
            quantized.forget_side_tensors(layer)
    target.leave(holders.shared_layers)
    replaced: list[torch.Tensor] = [
        param for param in target.params if param in kept or not pytorch.is_ordinary(param)
    ]
    replaced += (*target.shared_params, *target.buffers)
    target.replace({tensor: _empty(tensor) for tensor in replaced if not tensor.is_meta})
    for param in target.params:
        parameters.strip_shard(param)
        quantized.forget_side_tensors(param)
        if not param.is_meta:
            param.data = param.data.new_empty(0, device=HOST)
        pending.unmark(param)


def _keeps_its_values(param: nn.Parameter, plan: Plan, holders: Holders) -> bool:
    """Return whether a parameter that others hold keeps its values.

    A sharded parameter looks empty already. In the list that was made for the optimizer, it need not stay more.
    """
    if not partitions.is_partitioned(param) or param in holders.for_other_models:
        return True
    return plan.placement == "discard" and not param.requires_grad


def _hand_over(params: list[nn.Parameter], plan: Plan, ceiling: int) -> None:
    """Make these parameters independent of the buffers that they share with the rest of the model."""
    for param in filter(partitions.is_partitioned, params):
        partitions.cut_from_base(param)
        if (shard := zero3.shard_of(param)).ranks == 1:
            recover.adopt({param: shard.own_elements().view(shard.shape)})
    tensors = [partitions.stored(p) for p in params if pending.is_marked(p)]
    for device in {tensor.device for tensor in tensors} if not plan.is_stuck else ():
        packing.separate([t for t in tensors if t.device == device and packing.is_borrowed(t)], device, ceiling)
    for param in params:
        pending.unmark(param)


def _empty(tensor: torch.Tensor) -> torch.Tensor:
    values = torch.tensor([], dtype=tensor.dtype, device=HOST)
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
