"""The last step of a teardown: checking its own result. A state that nobody foresaw must not pass for success."""

from collections.abc import Iterator

import torch

from .._compat import closures, modules, parameters, partitions, pytorch
from ..engines import tombstone
from ..weights import guards
from .preflight import Plan
from .target import Target


def result(target: Target, plan: Plan, expected: list[torch.Size]) -> None:
    if problem := next(_problems(target, plan, expected), None):
        raise RuntimeError(problem)


def _problems(target: Target, plan: Plan, expected: list[torch.Size]) -> Iterator[str]:
    yield from (f"{path} was not emptied" for path, part in target.parts.items() if not tombstone.is_emptied(part))
    gone = target.part_ids
    for module in target.modules:
        if modules.has_zero3_engine(module) or any(modules.is_engine_hook(h, gone) for h in pytorch.hooks_on(module)):
            yield f"DeepSpeed still hooks a {type(module).__name__}"
    for param in target.params:
        if parameters.has_engine_attributes(param) or any(map(closures.is_engine_hook, pytorch.gradient_hooks(param))):
            yield f"DeepSpeed still hooks {_name(target, param)}"
    if plan.placement == "sharded":
        for param in filter(parameters.has_lost_its_shard, target.params):
            yield f"{_name(target, param)} has no shard"
    elif plan.destination is None:
        if not guards.is_discarded(target.model) and target.model in target.modules:
            yield "the model does not refuse to run"
    else:
        for param, shape in zip(target.params, expected, strict=True):
            if partitions.is_partitioned(param) or partitions.whole_shape(param) != shape:
                yield f"{_name(target, param)} is not whole, with the shape {tuple(shape)}"
            elif param.device != plan.destination and not (param.is_meta or plan.stays or plan.is_stuck):
                yield f"{_name(target, param)} is on {param.device}"


def _name(target: Target, param: torch.Tensor) -> str:
    return next((name for name, each in target.model.named_parameters() if each is param), "a parameter")
