"""The `only=` of `iter_weights()`."""

import fnmatch
import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Literal

import torch

from ..engine.listing import Unit
from ..errors import OptionError

Only = Literal["trainable"] | tuple[str, ...] | None


def parse(only: object) -> Only:
    if only is None:
        return None
    if isinstance(only, str):
        return "trainable" if only == "trainable" else (only,)
    patterns = tuple(only) if isinstance(only, Iterable) and not isinstance(only, torch.Tensor) else (only,)
    if wrong := [each for each in patterns if not isinstance(each, str)]:
        raise OptionError(f"only takes 'trainable', names or glob patterns, not {type(wrong[0]).__name__}.")
    return patterns


def select(units: list[Unit], only: Only) -> list[Unit]:
    """Return the units for these weights. One that is tied comes once, under the first name that was asked for."""
    if only is None:
        return units
    if only == "trainable":
        return [
            unit
            for unit in units
            if any(each.tensor is not None and each.tensor.requires_grad for each in unit.inputs)
        ]
    names = {name for unit in units for weight in unit.outputs for name in weight.names}
    wanted = names.intersection(only)  # A name can have a pattern's characters.
    for pattern in (each for each in only if each not in names):
        if not (matches := set(filter(re.compile(fnmatch.translate(pattern)).match, names))):
            raise OptionError(f"only={pattern!r} matches no weight. The names are like {min(names, default='')!r}.")
        wanted |= matches
    return [chosen for unit in units if (chosen := _narrowed(unit, wanted)).outputs]


def _narrowed(unit: Unit, wanted: set[str]) -> Unit:
    named = (replace(weight, names=tuple(name for name in weight.names if name in wanted)) for weight in unit.outputs)
    kept = {index: weight for index, weight in enumerate(named) if weight.names}
    return Unit(unit.inputs, list(kept.values()), unit.compute and functools.partial(_some, unit.compute, list(kept)))


def _some(
    compute: Callable[[list[torch.Tensor]], list[torch.Tensor]], indexes: list[int], values: list[torch.Tensor]
) -> list[torch.Tensor]:
    results = compute(values)
    return [results[index] for index in indexes]
