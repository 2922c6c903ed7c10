"""What one teardown works on, and what it must leave to other engines."""

import gc
import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from .._compat import (
    census,
    engines,
    features,
    modules,
    nvme,
    parallel,
    partitions,
    pytorch,
    quantized,
    strays,
    workers,
)
from .._compat.census import is_engine
from ..errors import OptionError
from . import tombstone


@dataclass
class EngineFacts:
    """What teardown needs to know of an engine, read while the engine is still whole."""

    engine: Any
    model: nn.Module
    stage: int
    birth: int
    parts: dict[str, Any]
    handles: list[RemovableHandle]
    params: list[nn.Parameter]
    trained: list[nn.Parameter]
    emptied: list[nn.Parameter]
    optional_names: set[str]
    leaves: list[nn.Module]
    user_settings: modules.UserSettings
    user_attributes: dict[nn.Parameter, dict[str, Any]]
    splits: list[str]
    layout: dict[str, Any]
    workers: list[BaseProcess]
    swap_files: list[Path]
    stand_in: Any

    @classmethod
    def of(cls, engine: Any, existing: list[Any]) -> "EngineFacts":
        if epitaph := tombstone.epitaph_of(engine):
            facts: EngineFacts = epitaph.unfinished
            return facts
        model = engines.model_of(engine)
        if model is None:
            raise OptionError(
                "This engine has no model: its constructor did not finish, or its `module` was removed. "
                "Release the model."
            )
        strays.take_back(engine, existing)
        parts = engines.parts_of(engine)
        return cls(
            engine=engine,
            model=model,
            stage=engines.stage_of(engine),
            birth=engines.birth_order(engine),
            parts=parts,
            handles=[handle for part in parts.values() for handle in engines.hook_handles(part)],
            params=engines.parameters_of(engine),
            trained=engines.trained_parameters(engine),
            emptied=engines.emptied_parameters(engine),
            optional_names=features.parameter_attributes(engine),
            leaves=modules.configured_leaves(engine, model),
            user_settings=modules.user_settings(engine),
            user_attributes=modules.user_attributes(engine),
            splits=parallel.splits(modules_in(model), engine),
            layout=parallel.layout_of(engine),
            workers=workers.of(engine),
            swap_files=nvme.optimizer_files(engine),
            stand_in=engines.stand_in(engine),
        )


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
        return any(tombstone.epitaph_of(facts.engine) is None for facts in self.engines)

    @property
    def part_ids(self) -> set[int]:
        return set(map(id, self.parts.values()))


def model_behind(engine: Any) -> nn.Module | None:
    """An engine's model, also after teardown, if it still exists."""
    epitaph = tombstone.epitaph_of(engine)
    return epitaph.living_model() if epitaph else engines.model_of(engine)


def device_of(thing: nn.Module) -> torch.device | None:
    """The GPU that an engine or model is on. A thread other than the main one starts on the first."""
    if not torch.cuda.is_initialized() or threading.current_thread() is threading.main_thread():
        return None
    params = (param for module in modules_in(thing) for param in module._parameters.values() if param is not None)
    return next((param.device for param in params if param.is_cuda), None)


def find(thing: nn.Module) -> Target:
    """The target for an engine, or for a model with every engine on it."""
    target = _find(thing)
    if target.shared_params:
        # Ranks must agree on what is shared, so an engine that only awaits collection cannot count.
        del target
        gc.collect()
        target = _find(thing)
    if target.shared_params and not target.params and not target.engines:
        raise OptionError("This module is part of a running engine's model. Release that engine, or its whole model.")
    return target


def _find(thing: nn.Module) -> Target:
    existing = census.engines()
    if is_engine(thing):
        chosen = [EngineFacts.of(thing, existing)]
        model = chosen[0].model
    else:
        model = _outermost(thing, existing)
        inside = {id(module) for module in modules_in(model)}
        on_model = [engine for engine in existing if id(_model_awaiting_teardown(engine)) in inside]
        chosen = [EngineFacts.of(engine, existing) for engine in sorted(on_model, key=engines.is_running)]
    others = [
        engine for engine in existing if engines.is_running(engine) and all(engine is not f.engine for f in chosen)
    ]
    claimed = {id(each) for engine in others for each in _claims(engine)}
    all_modules = modules_in(model)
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
    params = set(_parameters_in(model))
    for outer in map(_model_awaiting_teardown, existing):
        if outer is not None and model in modules_in(outer) and params.issuperset(_parameters_in(outer)):
            model = outer
    return model


def modules_in(model: nn.Module) -> list[nn.Module]:
    """Like `model.modules()`, but it passes through engines, destroyed ones too, to their models."""
    found: dict[nn.Module, None] = {}
    stack: list[nn.Module | None] = [model]
    while stack:
        module = stack.pop()
        if is_engine(module):
            stack.append(model_behind(module))
        elif module is not None and module not in found:
            found[module] = None
            stack += reversed(pytorch.children_of(module))
    return list(found)


def _parameters_in(model: nn.Module) -> list[nn.Parameter]:
    return pytorch.parameters_of(modules_in(model))


def _model_awaiting_teardown(engine: Any) -> nn.Module | None:
    if epitaph := tombstone.epitaph_of(engine):
        return epitaph.living_model() if epitaph.unfinished else None
    return None if engines.is_stand_in(engine) else engines.model_of(engine)


def _claims(engine: Any) -> list[Any]:
    return [*engines.parts_of(engine).values(), *engines.parameters_of(engine), *modules_in(engine)]
