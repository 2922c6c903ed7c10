"""Optimizers that have outlived their engine.

Nothing on the model refers to the engine of an older release, so it is collected when the user drops it. Its
optimizer, with all the memory, stays hooked to the parameters.
"""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from deepspeed.runtime.base_optimizer import DeepSpeedOptimizer
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from torch import nn

from ... import heap
from ..model import modules, parameters
from . import anatomy


def find(engines: Iterable[Any]) -> list[Any]:
    """The optimizers, and ZeRO-3's offload objects, that are part of none of these engines. Searches the heap."""
    taken = {id(part) for engine in engines for part in anatomy.parts_of(engine).values()}
    found = [each for each in heap.instances(DeepSpeedOptimizer, DeepSpeedZeRoOffload) if id(each) not in taken]
    inner = {id(part) for each in found for part in anatomy.parts_of(each).values() if part is not each}
    return [each for each in found if id(each) not in inner]


def parameters_of(orphan: Any) -> list[nn.Parameter]:
    model = vars(orphan).get("module")
    trained = [param for group in anatomy.groups_in(vars(orphan)) for param in group]
    return trained or ([] if model is None else list(model.parameters()))


def is_attached(orphan: Any) -> bool:
    """False once a teardown has cleaned its model."""
    if (model := vars(orphan).get("module")) is not None:
        return modules.has_zero3_engine(model)
    return any(map(parameters.views_a_flat_buffer, parameters_of(orphan)))


def model_of(orphan: Any) -> nn.Module:
    """Below ZeRO-3 it knows only the parameters' names. If the model is gone, a list of them stands for it."""
    if (model := vars(orphan).get("module")) is not None:
        return model  # type: ignore[no-any-return]
    names = vars(orphan).get("param_names") or {}
    for module in heap.instances(nn.Module) if names else ():
        if all(_parameter_at(module, name) is param for param, name in names.items()):
            return module  # type: ignore[no-any-return]
    return nn.ParameterList(parameters_of(orphan))


def _parameter_at(module: Any, name: str) -> Any:
    *path, last = name.split(".")
    for step in path:
        module = getattr(module, "__dict__", {}).get("_modules", {}).get(step)
    return getattr(module, "__dict__", {}).get("_parameters", {}).get(last)


def stand_in(orphan: Any, model: nn.Module) -> Any:
    """An engine with no more than a teardown reads."""
    state = vars(orphan)
    stage = 3 if "module" in state else 2 if state.get("partition_gradients") else int("bit16_groups" in state)
    engine = object.__new__(DeepSpeedEngine)
    config = SimpleNamespace(zero_optimization_stage=stage)
    vars(engine).update(module=model, optimizer=orphan, basic_optimizer=state.get("optimizer"), _config=config)
    anatomy.mark_destroyed(engine)
    return engine
