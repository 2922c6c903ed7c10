"""What one teardown works on, and what it must leave to other engines."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from torch import nn

from .. import heap
from .._compat import anatomy, features, fp8, modules, nvme, parallel, partitions, pytorch, quantized
from ..engine import registry, support
from ..engine.model import Model
from ..engine.view import Engine, State, modules_in


class EngineFacts:
    """What teardown needs to know of an engine, read while the engine is still whole."""

    def __init__(self, engine: Engine, existing: list[Engine]) -> None:
        registry.take_back_optimizer(engine, existing)
        self.engine, raw, known = engine, engine.raw, engine.bookkeeping
        self.was_built = engine.state not in (State.FAILED, State.ORPHANED)
        self.parts = engine.parts
        self.handles = [handle for part in self.parts.values() for handle in anatomy.hook_handles(part)]
        self.params, self.trained = engine.params, engine.mastered_params
        self.emptied = anatomy.emptied_parameters(raw)
        self.optional_names = features.parameter_attributes(raw, was_built=self.was_built)
        self.leaves = features.configured_leaves(raw, engine.model)
        self.user_settings, self.user_attributes = known.user_settings, known.user_attributes
        self.uses_subchannel, self.layout = fp8.uses_subchannel(raw), parallel.layout_of(raw)
        self.workers = features.workers_of(raw)
        self.swap_files = nvme.optimizer_files(anatomy.wrapper_of(raw))
        self.copy: Engine | None = registry.unlisted_copy(engine)  # None once it has been shut down.
        # Read now, because they come from hooks and attributes that the teardown removes.
        self.order, self.splits = engine.order, engine.splits


@dataclass
class Target:
    resolved: Model
    engines: list[EngineFacts]
    others: list[Engine]  # The engines that go on running.
    parts: dict[str, object]  # These three are the target's alone.
    params: list[nn.Parameter]
    modules: list[nn.Module]
    shared_params: list[nn.Parameter]  # These two are in use by one of the others.
    shared_modules: list[nn.Module]

    @property
    def model(self) -> nn.Module:
        return self.resolved.outermost

    @property
    def raw_others(self) -> list[DeepSpeedEngine]:
        return [engine.raw for engine in self.others]

    @property
    def partitioned(self) -> list[nn.Parameter]:
        return [param for param in self.params if partitions.is_partitioned(param)]

    @cached_property
    def buffers(self) -> list[torch.Tensor]:
        shared = set(pytorch.buffers_of(self.shared_modules))
        return [buffer for buffer in pytorch.buffers_of(self.modules) if buffer not in shared]

    @cached_property
    def quantized_layers(self) -> list[nn.Module]:
        return quantized.layers_among(self.modules)

    @cached_property
    def _never_cast(self) -> set[torch.Tensor]:
        return quantized.never_cast(self.quantized_layers)

    def weights(self) -> list[torch.Tensor]:
        """Return the tensors in which the target's weights are now."""
        side = (state[name] for layer in self.quantized_layers for state, name in quantized.side_slots(layer))
        return [*map(partitions.stored, self.params), *self.buffers, *side]

    def can_widen(self, tensor: torch.Tensor) -> bool:
        """Return whether the tensor holds 16-bit numbers, rather than packed bytes under that dtype."""
        return tensor.dtype in (torch.float16, torch.bfloat16) and tensor not in self._never_cast

    def replace(self, replacements: Mapping[torch.Tensor, Any]) -> None:
        """Put other tensors in the modules' slots, and forget the old ones."""
        if not replacements:
            return
        pytorch.replace_tensors(self.modules, replacements)
        lists: list[list[Any]] = [self.params, self.buffers]
        for tensors in (*lists, *(each for facts in self.engines for each in (facts.params, facts.trained))):
            tensors[:] = [replacements.get(tensor, tensor) for tensor in tensors]
        vars(self).pop("_never_cast", None)

    def leave(self, layers: Collection[nn.Module]) -> None:
        """Count these layers as another model's from now on, with the tensors that only they have."""
        if layers:
            self.shared_modules += layers
            self.modules = [module for module in self.modules if module not in layers]
            theirs = set(pytorch.parameters_of(layers))
            self.shared_params += theirs
            theirs.difference_update(pytorch.parameters_of(self.modules))
            self.params = [param for param in self.params if param not in theirs]
            for name in ("buffers", "quantized_layers"):
                vars(self).pop(name, None)

    @property
    def has_whole_engine(self) -> bool:
        return any(facts.engine.record is None for facts in self.engines)

    @property
    def part_ids(self) -> set[int]:
        return set(map(id, self.parts.values()))


def find(model: Model) -> Target:
    """Return the target as it is now. An earlier teardown of the same call may have changed the engines."""
    target = heap.without_garbage(lambda: _find(dataclasses.replace(model)), lambda found: found.shared_params)
    support.check("release()", target.resolved)
    return target


def _find(model: Model) -> Target:
    chosen = [
        cast(EngineFacts, engine.record.unfinished) if engine.record else EngineFacts(engine, model.all_engines)
        for engine in sorted(model.engines, key=lambda engine: engine.is_running)
    ]
    others = [engine for engine in model.all_engines if engine.is_running and engine not in model.engines]
    claimed = {
        id(each) for other in others for each in (*other.parts.values(), *other.params, *modules_in(other.model))
    }
    all_modules = modules_in(model.outermost)
    all_params = dict.fromkeys(pytorch.parameters_of(all_modules))
    outside = [param for facts in chosen for param in facts.params if param not in all_params]
    all_params.update(dict.fromkeys(outside))
    if any(map(partitions.is_partitioned, outside)):  # Layers that were taken out of the model.
        all_modules = list(dict.fromkeys([*all_modules, *modules.owners_of(outside)]))
    return Target(
        resolved=model,
        engines=chosen,
        others=others,
        parts={
            path if facts is chosen[-1] else f"older {path} {index}": part
            for index, facts in enumerate(chosen)
            for path, part in facts.parts.items()
            if id(part) not in claimed
        },
        params=[param for param in all_params if id(param) not in claimed],
        modules=[module for module in all_modules if id(module) not in claimed],
        shared_params=[param for param in all_params if id(param) in claimed],
        shared_modules=[module for module in all_modules if id(module) in claimed],
    )
