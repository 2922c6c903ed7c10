"""Everything on one rank that decides how an engine trains on."""

import weakref
from collections.abc import Callable, Iterable

import torch
from torch import nn

from .._compat import HOST, fp8, modules, partitions, quantized, training_state
from ..engine import extra_state, listing
from ..engine.generators import Generators
from ..engine.view import Engine, modules_in
from ..errors import OptionError
from ..shards import zero3
from . import schedules, storages
from .image import Graph, Image, Root, Writer

# Lightning keeps the name of the running hook in the last.
_NOT_STATE = ("_parameters", "_modules", "_current_fx_name")


class SavedState:
    """One snapshot's contents. It refers to the engine, so only the engine may hold it."""

    def __init__(self, engine: Engine, outside: Iterable[Root], *, to_host: bool, trainable_only: bool) -> None:
        """`outside` has what a framework counts for the engine."""
        self._engine, self._modules = engine, modules_in(engine.model)
        params = engine.params
        self._params, self._structure = [weakref.ref(param) for param in params], Structure(engine)
        self._trainable_only = trainable_only
        stepped = set(engine.stepped_params)
        self._saved = [weakref.ref(p) for p in params if not trainable_only or p.requires_grad or p in stepped]

        self._roots: list[Root] = [*training_state.roots(engine.raw), *outside]
        self._roots += [(scheduler, None) for scheduler in schedules.outside_schedulers(engine)]
        if not trainable_only:
            self._roots += [(module, training_state.of_quantized_layer(module)) for module in self._modules]
        holders = dict.fromkeys(extra_state.holders(engine.model).values())
        self._extra_states = [extra_state.setter(module, module.get_extra_state()) for module in holders]
        self._image = Image(graph := self._graph())

        whole = [param for param in _living(self._saved) if _stays_gathered(param)]
        sizes = storages.sizes(self._image.storages, to_host)
        sizes += [(HOST if to_host else param.device, param.nbytes) for param in whole]
        storages.check_room(sizes)
        storages.fill(list(graph.storages.values()), to_host)
        self._whole = {id(param): param.data.to(HOST if to_host else param.device, copy=True) for param in whole}
        self._generators = Generators()
        self.nbytes = sum(size for _, size in sizes)

    def _graph(self) -> Graph:
        saved, frozen = _living(self._saved), set[torch.Tensor]()
        if self._trainable_only:
            frozen = {*_living(self._params), *quantized.never_cast(quantized.layers_among(self._modules))}
        skipped = {module: _not_plain_attributes(module) for module in self._modules}
        try:
            self._engine.view_flat_buffers(saved)
            return Graph(self._roots, skipped, saved, frozen.difference(saved))
        finally:
            fp8.slice_again(saved)

    def writer(self, timeout: float, *, all_generators: bool) -> Callable[[], None]:
        """Check and allocate, and return a function that changes the engine and can be repeated."""
        params = self._engine.params
        if change := self._structure.first_change(self._engine):
            raise OptionError(f"The model is no longer the one in the snapshot: {change}.")
        zero3.finish_prefetches(params, self._modules, timeout)
        image = Writer(self._image, self._graph())

        def write() -> None:
            for param in filter(partitions.is_partitioned, params):
                self._reset_gathered(param)
            image.write()
            fp8.slice_again(params)
            for set_extra_state in self._extra_states:
                set_extra_state()
            training_state.rewind_native_optimizers(self._engine.raw)
            listing.note_writing(params)
            self._generators.restore_pytorch()
            if all_generators:
                self._generators.restore_python_and_numpy()

        return write

    def _reset_gathered(self, param: torch.Tensor) -> None:
        if (whole := self._whole.get(id(param))) is not None and _stays_gathered(param):
            partitions.forget_users(param)
            param.data.copy_(whole)
        else:
            zero3.repartition(param, write=False)
        partitions.drop_secondary_shard(param)


def _living(references: Iterable[weakref.ref[nn.Parameter]]) -> list[nn.Parameter]:
    return [param for reference in references if (param := reference()) is not None]


def _not_plain_attributes(module: nn.Module) -> set[str]:
    """Return those that a snapshot covers in another way, or that are not the model's."""
    return {*_NOT_STATE, *modules.machinery_of(module), *training_state.of_quantized_layer(module)}


def _stays_gathered(param: torch.Tensor) -> bool:
    """Return whether a parameter stays whole.

    ZeRO-3 keeps small parameters whole between steps, and scripts read them.
    """
    return partitions.stays_whole(param) and zero3.gathers_exactly(param)


class Structure:
    """The layers and parameters of a model, which a restore needs unchanged. It keeps none of them alive."""

    def __init__(self, engine: Engine) -> None:
        self._parts = {name: (weakref.ref(part), _kind_of(part)) for name, part in _parts_of(engine).items()}

    def first_change(self, engine: Engine) -> str | None:
        parts = _parts_of(engine)
        for name, (reference, kind) in self._parts.items():
            if name not in parts:
                return f"{name!r} has been removed"
            if parts[name] is not reference():
                return f"{name!r} has been replaced"
            if _kind_of(parts[name]) != kind:
                return f"{name!r} has been sharded, or has changed its class"
        return next((f"{name!r} has been added" for name in parts if name not in self._parts), None)


def _parts_of(engine: Engine) -> dict[str, nn.Module | nn.Parameter]:
    model = engine.model
    parts = dict([*model.named_modules(remove_duplicate=False), *model.named_parameters(remove_duplicate=False)])
    inside = set(model.parameters())
    outside = (param for param in engine.params if param not in inside)
    return parts | {f"parameter {number} outside the model": param for number, param in enumerate(outside)}


def _kind_of(part: nn.Module | nn.Parameter) -> tuple[type, bool]:
    return type(part), isinstance(part, nn.Parameter) and partitions.is_partitioned(part)
