"""The layouts in which transformers 5 saves some models, such as one weight for each expert."""

import collections
import copy
import functools
import importlib
import itertools
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from .._compat import pytorch
from ..errors import OptionError
from ..weights.listing import Weight
from ..weights.stream import Unit
from .pretrained import is_pretrained

Tensors = dict[str, torch.Tensor]

# Weights are converted one by one if that gives the same result, else a layer's together, else all together.
_GROUPINGS: tuple[Callable[[str], str], ...] = (str, lambda name: re.sub(r"(\.\d+)\.\D*$", r"\1", name), lambda _: "")


def _loading() -> Any:
    return sys.modules.get("transformers.core_model_loading")


def applies_to(model: Any) -> bool:
    return _loading() is not None and is_pretrained(model)


def _with_whole_shapes(model: Any, weights: Mapping[str, Weight]) -> Any:
    """Some conversions ask the model for a parameter's shape, and under ZeRO-3 it would give an empty one."""
    return pytorch.with_methods(model, get_parameter=lambda name: weights[name].on_meta())


def as_loaded(
    model: Any, saved: Mapping[str, torch.Tensor], weights: Mapping[str, Weight]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Give a checkpoint's tensors as `from_pretrained` would give them to the model. Unknown ones come as they are."""
    if not saved or not applies_to(model):
        yield from saved.items()
        return
    loading, stand_in = _loading(), _with_whole_shapes(model, weights)
    rules = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    jobs: dict[str, Any] = {}
    for name in sorted(saved, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(name, renamings, converters, model.base_model_prefix, weights)
        if target in weights and pattern is not None:
            if target not in jobs:
                jobs[target] = copy.deepcopy(by_pattern[pattern])
            jobs[target].add_tensor(target, name, pattern, saved[name])
        else:
            yield target if target in weights else name, saved[name]
    for target, job in jobs.items():
        try:
            results = job.convert(target, model=stand_in, config=model.config)
        except (KeyError, RuntimeError, ValueError) as error:
            raise OptionError(f"transformers cannot make {target!r} from the source: {error}.") from error
        yield from ((name, each[0] if isinstance(each, list) else each) for name, each in results.items())


def as_saved(model: Any, units: list[Unit]) -> list[Unit]:
    """Return units that give the tensors which `save_pretrained` would write."""
    if not applies_to(model):
        return units
    weights = {weight.name: weight for unit in units for weight in unit.outputs}
    revert = functools.partial(_loading().revert_weight_conversion, _with_whole_shapes(model, weights))
    stand_ins = {name: weight.on_meta() for name, weight in weights.items()}
    wanted: Tensors = revert(dict(stand_ins))
    new_names = {id(tensor): name for name, tensor in wanted.items()}
    done, left = [], []
    for unit in units:
        names = [new_names.get(id(stand_ins[weight.name]), "") for weight in unit.outputs]
        if all(names):
            done.append(
                unit._replace(outputs=[replace(w, names=(n,)) for w, n in zip(unit.outputs, names, strict=True)])
            )
        else:
            left.append(unit)
    for key in _GROUPINGS:
        groups = collections.defaultdict(list)
        for unit in left:
            groups[key(unit.outputs[0].name)].append(unit)
        left = []
        for group in groups.values():
            if converting := _converting(group, revert, wanted):
                done.append(converting)
            else:
                left += group
    if sorted(weight.name for unit in done for weight in unit.outputs) != sorted(wanted):
        raise OptionError("transformers cannot convert these weights a few at a time. Release the model first.")
    return done


def _converting(group: Sequence[Unit], revert: Callable[[Tensors], Tensors], wanted: Tensors) -> Unit | None:
    """Return one unit that converts the group's weights, or None if those need others too."""
    weights = [weight for unit in group for weight in unit.outputs]
    try:
        found = revert({weight.name: weight.on_meta() for weight in weights})
    except (KeyError, RuntimeError, ValueError):
        return None
    if any(name not in wanted or wanted[name].shape != tensor.shape for name, tensor in found.items()):
        return None

    def compute(values: list[torch.Tensor]) -> list[torch.Tensor]:
        rest, tensors = iter(values), list[torch.Tensor]()
        for unit in group:
            arguments = list(itertools.islice(rest, len(unit.inputs)))
            tensors += unit.compute(arguments) if unit.compute else arguments
        results = revert({weight.name: tensor for weight, tensor in zip(weights, tensors, strict=True)})
        return [results[name].contiguous() for name in found]

    is_packed = any(weight.is_packed for weight in weights)
    outputs = [Weight((name,), tensor.shape, tensor.dtype, is_packed=is_packed) for name, tensor in found.items()]
    return Unit([weight for unit in group for weight in unit.inputs], outputs, compute)
