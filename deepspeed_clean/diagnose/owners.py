"""The inventory of models and engines: each storage once, with its role and the parameters that it serves."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .._compat import anatomy, fp8, nvme, partitions, pytorch, quantized, roles
from ..memory import parked
from ..memory.inventory import Inventory, has_storage
from ..reports import Role

Named = dict[torch.Tensor, str]

WEIGHTS: tuple[Role, ...] = ("weights", "gathered_parameters")


def named_tensors(modules: Iterable[nn.Module]) -> Named:
    """The parameters and buffers of these modules and their children, named from the outermost."""
    modules = list(modules)
    children = {id(child) for module in modules for child in _table(module, "_modules").values()}
    names: Named = {}
    seen: set[int] = set()
    queue = [("", module) for module in modules if id(module) not in children]
    while queue:
        prefix, module = queue.pop()
        if id(module) not in seen:
            seen.add(id(module))
            for name, tensor in (_table(module, "_parameters") | _table(module, "_buffers")).items():
                names.setdefault(tensor, prefix + name)
            inner = _table(module, "_modules").items()
            queue += [(f"{prefix}{name}.", child) for name, child in reversed(inner)]
    return names


def _table(module: nn.Module, name: str) -> dict[str, Any]:
    # Through `dict` itself, because ZeRO-3's table gathers a parameter that is read from it.
    return {key: value for key, value in dict.items(vars(module).get(name, {})) if value is not None}


class Owned(NamedTuple):
    name: str
    role: Role
    storage: torch.UntypedStorage


class _Storages(Inventory):
    def __init__(self) -> None:
        super().__init__()
        self.found: dict[int, Owned] = {}

    def add(self, name: str, tensor: torch.Tensor, role: Role = "other") -> None:
        if has_storage(tensor) and (storage := tensor.untyped_storage()).nbytes():
            self.found.setdefault(pytorch.storage_id(tensor), Owned(name, role, storage))
        elif not pytorch.is_ordinary(tensor):
            for inner in pytorch.names_of_inner_tensors(tensor):
                self.add(name, getattr(tensor, inner), role)


def storages_of(models: Sequence[nn.Module], engines: Sequence[Any]) -> list[Owned]:
    """The storages themselves, wherever they are, with those that quantized weights keep beside their values."""
    collector, names = _Storages(), named_tensors(models)
    for tensor, name in names.items():
        for part in partitions.stored_parts(tensor):
            collector.add(name, part, "weights")
    for layer in quantized.layers_among(module for model in models for module in model.modules()):
        for state, name in quantized.side_slots(layer):
            collector.add(f"{name} of a quantized layer", state[name], "weights")
    _fill(collector, names, engines)
    return list(collector.found.values())


def make_readable(model: nn.Module, engines: Sequence[Any], wanted: Container[Role]) -> None:
    """For a call that reads these roles of an engine that may be asleep on disk."""
    if not parked.are_all_readable():
        parked.make_readable(each.storage for each in storages_of([model], engines) if each.role in wanted)


def inventory_of(modules: Iterable[nn.Module], alive: Sequence[Any]) -> Inventory:
    """The storages of these modules and engines."""
    inventory = Inventory()
    _fill(inventory, named_tensors(modules), alive)
    return inventory


def _fill(inventory: Inventory, names: Named, alive: Sequence[Any]) -> None:
    for engine in alive:
        names.update((param, "outside the model") for param in anatomy.parameters_of(engine) if param not in names)
    weights = {fp8.memory_of(partitions.stored(t)): name for t, name in names.items()}
    for name, tensor in _by_storage(weights):
        inventory.add(name, tensor, "weights")
    for name, tensor in _by_storage(dict(_gathered(names))):
        inventory.add(name, tensor, "gathered_parameters")
    for engine in alive:
        for master, params in roles.masters(engine):
            names[master] = _several([names[param] for param in params if param in names])
            inventory.add(names[master], master, "master_weights")
        for key, name, tensor in roles.optimizer_state(engine):
            inventory.add(f"{name} of {names.get(key, 'a parameter group')}", tensor, "optimizer_state")
    gradients = {t.grad: name for t, name in names.items() if t.is_leaf and t.grad is not None}
    for name, tensor in _by_storage(gradients):
        inventory.add(name, tensor, "gradients")
    for engine in alive:
        inventory.add_parts(anatomy.parts_of(engine))
    for param in filter(partitions.is_partitioned, names):
        inventory.add_helper("the NVMe swapper", nvme.swapper_of(param), "offload_buffers")


def _gathered(names: Named) -> Iterator[tuple[torch.Tensor, str]]:
    for param in filter(partitions.is_partitioned, names):
        yield param, names[param]
        if (copy := partitions.secondary_shard(param)) is not None:
            yield copy, names[param]


def _by_storage(names: Named) -> Iterator[tuple[str, torch.Tensor]]:
    sharing = defaultdict(list)
    for tensor in filter(has_storage, names):
        sharing[pytorch.storage_id(tensor)].append(tensor)
    return ((_several([names[tensor] for tensor in tensors]), tensors[0]) for tensors in sharing.values())


def _several(names: list[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more" if len(names) > 1 else "".join(names)
