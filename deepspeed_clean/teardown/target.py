"""What one teardown works on, and what it must leave to other engines."""

import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from .. import heap
from .._compat import anatomy, features, fp8, modules, nvme, parallel, parameters, partitions, pytorch, quantized
from ..engines import State, lost_parts, origin, registry, tombstone
from ..errors import OptionError


class EngineFacts:
    """What teardown needs to know of an engine, read while the engine is still whole."""

    def __init__(self, engine: Any, existing: list[Any]) -> None:
        if (model := anatomy.model_of(engine)) is None:
            raise OptionError(
                "This engine has no model: its constructor did not finish, or its `module` was removed. "
                "Release the model."
            )
        lost_parts.take_back_optimizer(engine, existing)
        self.engine, self.model = engine, model
        self.was_built = registry.state_of(engine) not in (State.FAILED, State.ORPHANED)
        self.stage, self.birth = anatomy.stage_of(engine), anatomy.birth_order(engine)
        self.origin = origin.of(engine)
        self.parts = anatomy.parts_of(engine)
        self.handles = [handle for part in self.parts.values() for handle in anatomy.hook_handles(part)]
        self.params, self.trained = anatomy.parameters_of(engine), anatomy.trained_parameters(engine)
        self.emptied = anatomy.emptied_parameters(engine)
        self.optional_names = features.parameter_attributes(engine, was_built=self.was_built)
        self.leaves = features.configured_leaves(engine, model)
        self.user_settings, self.user_attributes = modules.user_settings(engine), modules.user_attributes(engine)
        self.remembers_user_settings = modules.remembers_user_settings(engine)
        self.uses_subchannel = fp8.uses_subchannel(engine)
        self.splits, self.layout = parallel.splits(registry.modules_in(model), engine), parallel.layout_of(engine)
        self.workers = features.workers_of(engine)
        self.swap_files = nvme.optimizer_files(anatomy.wrapper_of(engine))
        self.copy = registry.unlisted_copy(engine)  # None once it has been shut down.


def _facts_of(engine: Any, existing: list[Any]) -> EngineFacts:
    record = tombstone.record_of(engine)
    return record.unfinished if record else EngineFacts(engine, existing)


@dataclass
class Target:
    model: nn.Module
    engines: list[EngineFacts]
    others: list[Any]  # The engines that go on running.
    parts: dict[str, Any]  # These three are the target's alone.
    params: list[nn.Parameter]
    modules: list[nn.Module]
    shared_params: list[nn.Parameter]  # These two are in use by one of the others.
    shared_modules: list[nn.Module]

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

    def can_widen(self, tensor: torch.Tensor) -> bool:
        """Whether it holds 16-bit numbers, rather than packed bytes under that dtype."""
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
        return any(registry.state_of(facts.engine) not in (State.RELEASING, State.RELEASED) for facts in self.engines)

    @property
    def part_ids(self) -> set[int]:
        return set(map(id, self.parts.values()))


def device_of(thing: nn.Module) -> torch.device | None:
    """The GPU that an engine or model is on. A thread other than the main one starts on the first."""
    if not torch.cuda.is_initialized() or threading.current_thread() is threading.main_thread():
        return None
    params = (
        param for module in registry.modules_in(thing) for param in module._parameters.values() if param is not None
    )
    return next((param.device for param in params if param.is_cuda), None)


def find(thing: nn.Module) -> Target:
    """The target for an engine, or for a model with every engine on it."""
    target = heap.without_garbage(lambda: _find(thing), lambda found: found.shared_params)
    if target.shared_params and not target.params and not target.engines:
        raise OptionError("This module is part of a running engine's model. Release that engine, or its whole model.")
    return target


def _find(thing: nn.Module) -> Target:
    existing = registry.find()
    running = [engine for engine in existing if registry.state_of(engine) is State.RUNNING]
    if anatomy.is_engine(thing):
        chosen = [_facts_of(thing, existing)]
        model = chosen[0].model
    else:
        model = _outermost(thing, existing)
        inside = {id(module) for module in registry.modules_in(model)}
        on_model = [engine for engine in existing if id(registry.model_of(engine)) in inside]
        if not on_model and any(map(parameters.has_engine_attributes, registry.parameters_in(model))):
            on_model = lost_parts.stand_ins(existing, model)
        chosen = [_facts_of(engine, existing) for engine in sorted(on_model, key=running.__contains__)]
    others = [engine for engine in running if all(engine is not facts.engine for facts in chosen)]
    claimed = {id(each) for engine in others for each in _claims(engine)}
    all_modules = registry.modules_in(model)
    all_params = dict.fromkeys(pytorch.parameters_of(all_modules))
    outside = [param for facts in chosen for param in facts.params if param not in all_params]
    all_params.update(dict.fromkeys(outside))
    if any(map(partitions.is_partitioned, outside)):  # Layers that were taken out of the model.
        all_modules = list(dict.fromkeys([*all_modules, *modules.owners_of(outside)]))
    return Target(
        model=model,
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


def _outermost(model: nn.Module, existing: list[Any]) -> nn.Module:
    """The model itself, or the wrapper around it, such as `torch.compile`'s, that an engine was given."""
    params = set(registry.parameters_in(model))
    for outer in map(registry.model_of, existing):
        if (
            outer is not None
            and model in registry.modules_in(outer)
            and params.issuperset(registry.parameters_in(outer))
        ):
            model = outer
    return model


def _claims(engine: Any) -> list[Any]:
    return [*anatomy.parts_of(engine).values(), *anatomy.parameters_of(engine), *registry.modules_in(engine)]
