"""transformers' format: what `from_pretrained` needs in a folder, and the names that `save_pretrained` gives weights.

transformers 5 saves some models in another layout, such as one weight for each expert. It does the converting.
"""

from __future__ import annotations

import collections
import copy
import functools
import importlib
import inspect
import itertools
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from .._compat import pytorch
from ..engine.listing import Unit, Weight
from ..errors import OptionError
from .framework import imported

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Tensors = dict[str, torch.Tensor]

# Weights are converted one by one if that gives the same result, else a layer's together, else all together.
_GROUPINGS: tuple[Callable[[str], str], ...] = (str, lambda name: re.sub(r"(\.\d+)\.\D*$", r"\1", name), lambda _: "")


def is_pretrained(model: PreTrainedModel) -> bool:
    return isinstance(model, imported("transformers.modeling_utils:PreTrainedModel"))


def is_untied(model: PreTrainedModel, weights: Sequence[Weight]) -> bool:
    """Return whether the configuration ties embeddings that merging an adapter has made different."""
    if not (is_pretrained(model) and getattr(model.config, "tie_word_embeddings", False)):
        return False
    return any(all(_is_tied_on_load(model, name) for name in weight.names) for weight in weights)


def has_own_head(model: PreTrainedModel, weights: Sequence[Weight]) -> bool:
    """Return whether the output embeddings are among a checkpoint's weights, as they are not if tied."""
    head = model.get_output_embeddings() if is_pretrained(model) else None
    path = next((path for path, module in model.named_modules() if module is head), None)
    return path is not None and any(weight.name.endswith(f"{path.rpartition('.')[2]}.weight") for weight in weights)


def must_untie_config(model: PreTrainedModel) -> bool:
    """Return whether the saved configuration has to say that the embeddings are not tied.

    T5's family and Switch also take that setting to mean that the logits are scaled, so there it must stay. Given
    two different embeddings, transformers 5 loads both whatever the setting says.
    """
    forwards = {inspect.unwrap(type(module).forward) for module in model.modules()}
    is_read = any("tie_word_embeddings" in getattr(getattr(f, "__code__", None), "co_names", ()) for f in forwards)
    if not (is_read or hasattr(model.config, "scale_decoder_outputs")):
        return True
    if not hasattr(model, "all_tied_weights_keys"):
        raise OptionError(
            f"This {type(model).__name__}'s tied embeddings differ, and untying them in its configuration would "
            "change its logits. Save the adapter without merging, or use transformers 5."
        )
    return False


def _is_tied_on_load(model: PreTrainedModel, name: str) -> bool:
    if hasattr(model, "all_tied_weights_keys"):  # From transformers 5.
        return name in model.all_tied_weights_keys
    patterns = sys.modules["transformers.modeling_utils"]._get_tied_weight_keys(model)
    return model.config.tie_word_embeddings and any(re.search(pattern, name) for pattern in patterns)


def names_to_save(model: PreTrainedModel, weight: Weight, untied: bool) -> Sequence[str]:
    """Return the names under which a weight is saved.

    `from_pretrained` ties only what the model's class declares, so any other tied name is saved too.
    """
    if may_be_missing(model, weight.name) and not getattr(weight.tensor, "requires_grad", False):
        return ()
    if not is_pretrained(model) or len(weight.names) == 1:
        return weight.names[:1]
    return (
        weight.names
        if untied
        else [name for name in weight.names if not _is_tied_on_load(model, name)] or weight.names
    )


def save_config(
    model: PreTrainedModel, folder: Path, weights: Sequence[Weight], *, untie: bool, is_dequantized: bool
) -> None:
    if not hasattr(getattr(model, "config", None), "save_pretrained"):
        return
    config = copy.deepcopy(model.config)
    sizes = collections.Counter[torch.dtype]()
    for weight in weights:
        sizes[weight.dtype] += weight.shape.numel() if weight.can_cast else 0
    parts = [config, *filter(None, (getattr(config, name, None) for name in getattr(config, "sub_configs", ())))]
    for part in parts:
        vars(part)["dtype" if "dtype" in vars(part) else "torch_dtype"] = sizes.most_common(1)[0][0]
        if untie and hasattr(part, "tie_word_embeddings"):
            part.tie_word_embeddings = False
    vars(config).pop("transformers_weights", None)  # It names the file from which the model was loaded.
    if is_dequantized:
        vars(config).pop("quantization_config", None)
    if is_pretrained(model):
        config.architectures = [type(model).__name__]
        if model._auto_class is not None:
            importlib.import_module("transformers.dynamic_module_utils").custom_object_save(
                model, folder, config=config
            )
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
    config.save_pretrained(folder)


def spellings(model: PreTrainedModel, name: str) -> list[str]:
    """Return what a saved name may be called in the model.

    A checkpoint of a model with a head fits the model without, and the other way round.
    """
    prefix = f"{model.base_model_prefix}." if is_pretrained(model) else ""
    renamed = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
    for pattern, replacement in (getattr(model, "_checkpoint_conversion_mapping", None) or {}).items():
        if re.search(pattern, renamed):
            renamed = re.sub(pattern, replacement, renamed)
            break
    return [name, renamed, prefix + renamed, renamed.removeprefix(prefix)] if prefix else [name]


def may_be_unknown(model: PreTrainedModel, name: str) -> bool:
    """Return whether a source may have this name in vain.

    Older checkpoints have buffers that the class has since dropped.
    """
    patterns = [r"rotary_emb\.inv_freq$", *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())]
    return is_pretrained(model) and any(re.search(pattern, name) for pattern in patterns)


def may_be_missing(model: PreTrainedModel, name: str) -> bool:
    return is_pretrained(model) and name in (model._keys_to_ignore_on_save or ())


def _loading() -> Any:
    return sys.modules.get("transformers.core_model_loading")


def has_conversions(model: PreTrainedModel) -> bool:
    return _loading() is not None and is_pretrained(model)


def _with_whole_shapes(model: PreTrainedModel, weights: Mapping[str, Weight]) -> PreTrainedModel:
    """Return a stand-in for the model.

    Some conversions ask the model for a parameter's shape, and under ZeRO-3 it would give an empty one.
    """
    return pytorch.with_methods(model, get_parameter=lambda name: weights[name].on_meta())


def as_loaded(
    model: PreTrainedModel, saved: Mapping[str, torch.Tensor], weights: Mapping[str, Weight]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Give a checkpoint's tensors as `from_pretrained` would give them to the model. Unknown ones come as they are."""
    if not saved or not has_conversions(model):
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


def as_saved(model: PreTrainedModel, units: list[Unit]) -> list[Unit]:
    """Return units that give the tensors which `save_pretrained` would write."""
    if not has_conversions(model):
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
