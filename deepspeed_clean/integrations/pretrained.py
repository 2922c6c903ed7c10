"""What transformers' `from_pretrained` needs in a folder, and the names that its `save_pretrained` gives weights."""

import collections
import copy
import importlib
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..weights.listing import Weight
from .framework import imported

# A rotary embedding with dynamic scaling changes these together with its buffer.
MODULE_STATE = ("max_seq_len_cached", "attention_scaling")


def _is_pretrained(model: Any) -> bool:
    return isinstance(model, imported("transformers.modeling_utils:PreTrainedModel"))


def is_untied(model: Any, weights: Sequence[Weight]) -> bool:
    """Whether the configuration ties embeddings that merging an adapter has made different."""
    if not (_is_pretrained(model) and getattr(model.config, "tie_word_embeddings", False)):
        return False
    return any(all(_is_tied_on_load(model, name) for name in weight.names) for weight in weights)


def _is_tied_on_load(model: Any, name: str) -> bool:
    if hasattr(model, "all_tied_weights_keys"):  # From transformers 5.
        return name in model.all_tied_weights_keys
    patterns = sys.modules["transformers.modeling_utils"]._get_tied_weight_keys(model)
    return model.config.tie_word_embeddings and any(re.search(pattern, name) for pattern in patterns)


def names_to_save(model: Any, weight: Weight, untied: bool) -> Sequence[str]:
    """`from_pretrained` ties only what the model's class declares, so any other tied name is saved too."""
    if not _is_pretrained(model) or len(weight.names) == 1:
        return weight.names[:1]
    return (
        weight.names
        if untied
        else [name for name in weight.names if not _is_tied_on_load(model, name)] or weight.names
    )


def save_config(model: Any, folder: Path, weights: Sequence[Weight], untied: bool) -> None:
    if not hasattr(getattr(model, "config", None), "save_pretrained"):
        return
    config = copy.deepcopy(model.config)
    sizes = collections.Counter[torch.dtype]()
    for weight in weights:
        sizes[weight.dtype] += weight.shape.numel() * weight.can_cast
    parts = [config, *filter(None, (getattr(config, name, None) for name in getattr(config, "sub_configs", ())))]
    for part in parts:
        vars(part)["dtype" if "dtype" in vars(part) else "torch_dtype"] = sizes.most_common(1)[0][0]
        if untied and hasattr(part, "tie_word_embeddings"):
            part.tie_word_embeddings = False
    if not any(weight.is_packed for weight in weights):
        vars(config).pop("quantization_config", None)
    if _is_pretrained(model):
        config.architectures = [type(model).__name__]
        if model._auto_class is not None:
            importlib.import_module("transformers.dynamic_module_utils").custom_object_save(
                model, folder, config=config
            )
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
    config.save_pretrained(folder)


def spellings(model: Any, name: str) -> list[str]:
    """A checkpoint of a model with a head fits the model without, and the other way round."""
    prefix = f"{model.base_model_prefix}." if _is_pretrained(model) else ""
    renamed = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
    for pattern, replacement in (getattr(model, "_checkpoint_conversion_mapping", None) or {}).items():
        if re.search(pattern, renamed):
            renamed = re.sub(pattern, replacement, renamed)
            break
    return [name, renamed, prefix + renamed, renamed.removeprefix(prefix)] if prefix else [name]


def may_be_unknown(model: Any, name: str) -> bool:
    """Older checkpoints have buffers that the class has since dropped."""
    patterns = [r"rotary_emb\.inv_freq$", *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())]
    return _is_pretrained(model) and any(re.search(pattern, name) for pattern in patterns)


def may_be_missing(model: Any, name: str) -> bool:
    return _is_pretrained(model) and name in (model._keys_to_ignore_on_save or ())


def kept_for_conversion(model: Any, tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that does not own its memory lies in a mapped file. Any other may be overwritten by the next pair."""
    if not _is_pretrained(model) or tensor.is_meta:
        return tensor.new_empty(0)
    return tensor.to("cpu", copy=tensor.untyped_storage().resizable())


def converted(
    model: Any, saved: Mapping[str, torch.Tensor], wanted: Collection[str]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Undoes the layout in which transformers 5 saves some models, such as one weight for each expert.

    What that does not turn into a wanted name comes as it is.
    """
    loading = sys.modules.get("transformers.core_model_loading")
    if not saved or loading is None or not _is_pretrained(model):
        yield from saved.items()
        return
    rules = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    jobs: dict[str, Any] = {}
    known = dict.fromkeys(wanted, True)
    for name in sorted(saved, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(name, renamings, converters, model.base_model_prefix, known)
        if target in known and pattern is not None:
            jobs.setdefault(target, copy.deepcopy(by_pattern[pattern])).add_tensor(target, name, pattern, saved[name])
        else:
            yield target if target in known else name, saved[name]
    for target, job in jobs.items():
        for name, result in job.convert(target, model=model, config=model.config).items():
            yield name, result[0] if isinstance(result, list) else result
