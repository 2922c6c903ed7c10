"""The one inventory of what models and engines hold: each storage once, with its name, its role and its place."""

from collections import defaultdict, deque
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from .._compat import accelerator, closures, fp8, nvme, optimizers, partitions, pytorch, quantized, references
from .._compat.pytorch.storages import WeakRef
from ..memory import parked, parking
from ..memory.extents import Memory
from ..reports import Place, Role
from .view import Engine

Names = dict[torch.Tensor, str]

WEIGHTS: tuple[Role, ...] = ("weights", "gathered_parameters")
_FOR_NEXT_SLEEP = "the buffers for the next sleep"
_NO_STORAGE = WeakRef(torch.UntypedStorage(device="cpu"))  # It has expired.
_ATOMS = frozenset({type(None), bool, int, float, str})


class Entry(NamedTuple):
    name: str
    role: Role
    place: Place
    address: int
    nbytes: int
    reference: StorageWeakRef


class Inventory:
    """Storages by their id, each under the first name that led to it. It keeps none of them alive."""

    def __init__(self, modules: Iterable[nn.Module] = (), engines: Sequence[Engine] = ()) -> None:
        """List what the modules and their children hold, and the engines with their models."""
        self.entries: dict[int, Entry] = {}
        self._on_disk: dict[int, Entry] = {}
        layers = _layers_by_prefix([*modules, *(engine.model for engine in engines if engine.has_model)])
        names = _names_in(layers)
        for engine in engines:
            names.update((param, "outside the model") for param in engine.params if param not in names)
        self._add_weights(names, layers)
        for engine in engines:
            self._add_optimizer(engine, names)
        self._add_shared({t.grad: name for t, name in names.items() if t.is_leaf and t.grad is not None}, "gradients")
        self._add_the_rest(engines, names)

    def add(self, name: str, tensor: torch.Tensor, role: Role = "other") -> None:
        """Add a tensor's storage, or the storages inside a wrapper subclass."""
        for part in _with_memory(tensor):
            if (key := pytorch.storage_id(part)) in self.entries:
                continue
            storage = part.untyped_storage()
            slot, reference = parked.slot_of(storage), StorageWeakRef(storage)
            if slot is not None and slot.is_on_disk:
                self._on_disk.setdefault(key, Entry(name, role, "host", 0, storage.nbytes(), reference))
            elif storage.nbytes():
                is_pinned = slot is not None or accelerator.is_pinned(part)
                place: Place = "pinned" if is_pinned else "host" if part.is_cpu else "device"
                self.entries[key] = Entry(name, role, place, storage.data_ptr(), storage.nbytes(), reference)

    def storages(self) -> Iterator[tuple[Entry, torch.UntypedStorage]]:
        """Yield the storages that still exist, also those that are asleep in a file."""
        for entry in (*self.entries.values(), *self._on_disk.values()):
            if (storage := references.revive(entry.reference)) is not None:
                yield entry, storage

    def _add_shared(self, names: Names, role: Role) -> None:
        """Add tensors of which several may view one storage, under a name that says so."""
        sharing = defaultdict(list)
        for tensor in names:
            sharing[pytorch.storage_id(tensor) if has_storage(tensor) else id(tensor)].append(tensor)
        for tensors in sharing.values():
            self.add(_several([names[tensor] for tensor in tensors]), tensors[0], role)

    def _add_weights(self, names: Names, layers: dict[nn.Module, str]) -> None:
        self._add_shared({part: name for t, name in names.items() for part in partitions.stored_parts(t)}, "weights")
        for layer, prefix in layers.items():
            for holder, key in quantized.side_slots(layer):
                self.add(prefix + key, holder[key], "weights")
        gathered: Names = {}
        for param in filter(partitions.is_partitioned, names):
            gathered[param] = names[param]
            if (copy := partitions.secondary_shard(param)) is not None:
                gathered[copy] = names[param]
        self._add_shared(gathered, "gathered_parameters")
        for param in filter(partitions.is_partitioned, names):
            self.add_earlier_copies(names[param], param)

    def add_earlier_copies(self, name: str, param: torch.Tensor) -> None:
        """Add a parameter's gathered copies that ZeRO-3 has released, and that views still keep."""
        for storage in map(references.revive, partitions.earlier_copies(param)):
            if storage is not None:
                self.add(
                    name, torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage), "gathered_parameters"
                )

    def _add_optimizer(self, engine: Engine, names: Names) -> None:
        for master, params in optimizers.masters(engine.raw):
            names[master] = _several([names[param] for param in params if param in names])
            self.add(names[master], master, "master_weights")
        for key, name, tensor in optimizers.optimizer_state(engine.raw):
            self.add(f"{name} of {names.get(key, 'a parameter group')}", tensor, "optimizer_state")

    def _add_the_rest(self, engines: Sequence[Engine], names: Names) -> None:
        """Add what the engines' parts refer to, through containers and DeepSpeed's helper objects."""
        roots: list[tuple[Role, str, object]] = []
        seen: set[int] = set()
        for engine in engines:
            parts = engine.parts
            seen.update(map(id, parts.values()))
            roots += optimizers.owned_attributes(parts)
            roots.append(("offload_buffers", _FOR_NEXT_SLEEP, engine.bookkeeping.idle_buffers))
            for memory in (each for each in engine.bookkeeping.idle_buffers.values() if isinstance(each, Memory)):
                self.entries[id(memory)] = Entry(
                    _FOR_NEXT_SLEEP, "offload_buffers", "pinned", *memory.span, _NO_STORAGE
                )
        for swapper in nvme.swappers_of(names):
            roots.append(("offload_buffers", "the NVMe swapper", swapper))
        for role, name, root in roots:
            for tensor in _tensors_from(root, seen):
                self.add(name, tensor, role)
                if tensor.is_leaf and tensor.grad is not None:
                    self.add(f"{name}.grad", tensor.grad, "gradients")


def make_readable(model: nn.Module, engines: Sequence[Engine], roles: Container[Role]) -> None:
    """Read these roles into host memory, if they are asleep in a file that the GPU cannot read."""
    if not parked.are_all_readable():
        parking.make_readable(each for entry, each in Inventory([model], engines).storages() if entry.role in roles)


def has_storage(tensor: torch.Tensor) -> bool:
    return pytorch.is_ordinary(tensor) and tensor.numel() > 0 and not tensor.is_meta


def _with_memory(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the tensor, or those inside a wrapper subclass. A slice of a flat buffer is counted with that buffer."""
    if pytorch.is_ordinary(tensor):
        return [tensor] if tensor.numel() and not tensor.is_meta else []
    names = [] if fp8.is_slice(tensor) else pytorch.names_of_inner_tensors(tensor)
    return [part for name in names for part in _with_memory(getattr(tensor, name))]


def describe(tensor: torch.Tensor) -> str:
    return f"{type(tensor).__name__} {tuple(tensor.shape)}, {tensor.dtype}"


def storage_sizes(tensors: Iterable[torch.Tensor]) -> dict[int, int]:
    """Return the sizes of the tensors' storages, by their ids."""
    return {pytorch.storage_id(t): t.untyped_storage().nbytes() for each in tensors for t in _with_memory(each)}


def named_tensors(modules: Iterable[nn.Module]) -> Names:
    """Return the parameters and buffers of these modules and their children, named from the outermost."""
    return _names_in(_layers_by_prefix(list(modules)))


def _layers_by_prefix(modules: list[nn.Module]) -> dict[nn.Module, str]:
    """Pass over the modules that are emptied or not yet built, which a search of the heap finds too."""
    children = {id(child) for module in modules for child in _table(module, "_modules").values()}
    found: dict[nn.Module, str] = {}
    stack = [("", module) for module in modules if id(module) not in children]
    while stack:
        prefix, module = stack.pop()
        if module not in found and "_modules" in vars(module):
            found[module] = prefix
            stack += [(f"{prefix}{name}.", child) for name, child in reversed(_table(module, "_modules").items())]
    return found


def _names_in(layers: dict[nn.Module, str]) -> Names:
    names: Names = {}
    for module, prefix in layers.items():
        for name, tensor in (_table(module, "_parameters") | _table(module, "_buffers")).items():
            names.setdefault(tensor, prefix + name)
    return names


def _table(module: nn.Module, name: str) -> dict[str, Any]:
    table = vars(module).get(name, {})
    # Through `dict` itself, because ZeRO-3's table gathers a parameter that is read from it. TorchScript's is none.
    items = dict.items(table) if isinstance(table, dict) else table.items()
    return {key: value for key, value in items if value is not None}


def _several(names: list[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more" if len(names) > 1 else "".join(names)


def _tensors_from(root: object, seen: set[int]) -> Iterator[torch.Tensor]:
    """Yield the nearest first. Skip the objects whose ids are in `seen`, and add the others to it."""
    queue: list[Any] = [root]
    for found in queue:  # It grows meanwhile.
        kind = type(found)
        if kind in _ATOMS or id(found) in seen:
            continue
        seen.add(id(found))
        if issubclass(kind, torch.Tensor):
            yield found
        elif issubclass(kind, dict):
            queue += found.values()
        elif issubclass(kind, (list, tuple, set, deque)):
            queue += found
        elif closures.is_deepspeeds(kind) and not issubclass(kind, nn.Module):
            queue += getattr(found, "__dict__", {}).values()
