"""Everything on one rank that decides how an engine trains on."""

import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import nn

from .. import heap
from .._compat import HOST, anatomy, partitions, quantized, training_state
from ..engines import registry
from ..errors import OptionError
from ..weights import zero3
from . import storages
from .generators import Generators
from .image import Graph, Image, Root, Writer


class SavedState:
    """It refers to the engine, so only the engine may hold it."""

    def __init__(
        self, engine: Any, module_attributes: Collection[str], *, to_host: bool, trainable_only: bool
    ) -> None:
        self._engine, self._modules = engine, registry.modules_in(engine)
        params = anatomy.parameters_of(engine)
        self._params, self._layout = [weakref.ref(param) for param in params], _layout(params)
        self._trainable_only = trainable_only
        stepped = set(anatomy.parameters_stepped(engine))
        self._saved = [weakref.ref(p) for p in params if not trainable_only or p.requires_grad or p in stepped]

        self._roots: list[Root] = [*training_state.roots(engine), *((s, None) for s in _outside_schedulers(engine))]
        for module in self._modules:
            own = () if trainable_only else training_state.of_quantized_layer(module)
            self._roots.append((module, (*training_state.OF_MODULES, *module_attributes, *own)))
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
        return Graph(self._roots, saved, frozen.difference(saved))

    def writer(self, timeout: float) -> Callable[[], None]:
        """Checks and allocates. What it returns changes the engine, and can be repeated."""
        params = anatomy.parameters_of(self._engine)
        if set(params) != set(_living(self._params)) or _layout(_living(self._params)) != self._layout:
            raise OptionError("Parameters have been added, replaced or sharded since the snapshot.")
        zero3.finish_prefetches(params, self._modules, timeout)
        image = Writer(self._image, self._graph())

        def write() -> None:
            for param in filter(partitions.is_partitioned, params):
                self._reset_gathered(param)
            image.write()
            training_state.rewind_native_optimizers(self._engine)
            torch.clear_autocast_cache()
            self._generators.restore()

        return write

    def _reset_gathered(self, param: Any) -> None:
        if (whole := self._whole.get(id(param))) is not None and _stays_gathered(param):
            partitions.forget_users(param)
            param.data.copy_(whole)
        else:
            zero3.repartition(param, write=False)
        partitions.drop_secondary_shard(param)


def _living(references: Iterable[weakref.ref[nn.Parameter]]) -> list[nn.Parameter]:
    return [param for reference in references if (param := reference()) is not None]


def _layout(params: Iterable[nn.Parameter]) -> list[bool]:
    return list(map(partitions.is_partitioned, params))


def _stays_gathered(param: Any) -> bool:
    """ZeRO-3 keeps small parameters whole between steps, and scripts read them."""
    is_whole = partitions.is_partitioned(param) and partitions.is_gathered(param) and partitions.has_its_shape(param)
    return is_whole and partitions.is_persistent(param) and zero3.gathers_exactly(param)


def _outside_schedulers(engine: Any) -> list[Any]:
    """Trainers and scripts often keep the scheduler to themselves. Its optimizer may be a wrapper of ours."""
    if not anatomy.trains(engine) or engine.lr_scheduler is not None:
        return []
    own = {id(group) for group in engine.optimizer.param_groups}
    return [
        scheduler
        for scheduler in heap.instances(*training_state.SCHEDULERS)
        if not own.isdisjoint(map(id, getattr(vars(scheduler).get("optimizer"), "param_groups", None) or ()))
    ]
