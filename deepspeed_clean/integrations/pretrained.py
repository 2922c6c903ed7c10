"""What transformers' `from_pretrained` needs in a folder, and the names that its `save_pretrained` gives weights."""

import collections
import copy
import importlib
import inspect
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..errors import OptionError
from ..weights.listing import Weight
from .framework import imported


def is_pretrained(model: Any) -> bool:
    return isinstance(model, imported("transformers.modeling_utils:PreTrainedModel"))


def is_untied(model: Any, weights: Sequence[Weight]) -> bool:
    """Whether the configuration ties embeddings that merging an adapter has made different."""
    if not (is_pretrained(model) and getattr(model.config, "tie_word_embeddings", False)):
        return False
    return any(all(_is_tied_on_load(model, name) for name in weight.names) for weight in weights)


def must_untie_config(model: Any) -> bool:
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


def _is_tied_on_load(model: Any, name: str) -> bool:
    if hasattr(model, "all_tied_weights_keys"):  # From transformers 5.
        return name in model.all_tied_weights_keys
    patterns = sys.modules["transformers.modeling_utils"]._get_tied_weight_keys(model)
    return model.config.tie_word_embeddings and any(re.search(pattern, name) for pattern in patterns)


def names_to_save(model: Any, weight: Weight, untied: bool) -> Sequence[str]:
    """`from_pretrained` ties only what the model's class declares, so any other tied name is saved too."""
    if may_be_missing(model, weight.name) and not getattr(weight.tensor, "requires_grad", False):
        return ()
    if not is_pretrained(model) or len(weight.names) == 1:
        return weight.names[:1]
    return (
        weight.names
        if untied
        else [name for name in weight.names if not _is_tied_on_load(model, name)] or weight.names
    )


def save_config(model: Any, folder: Path, weights: Sequence[Weight], *, untie: bool, is_dequantized: bool) -> None:
    if not hasattr(getattr(model, "config", None), "save_pretrained"):
        return
    config = copy.deepcopy(model.config)
    sizes = collections.Counter[torch.dtype]()
    for weight in weights:
        sizes[weight.dtype] += weight.shape.numel() * weight.can_cast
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


def spellings(model: Any, name: str) -> list[str]:
    """A checkpoint of a model with a head fits the model without, and the other way round."""
    prefix = f"{model.base_model_prefix}." if is_pretrained(model) else ""
    renamed = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
    for pattern, replacement in (getattr(model, "_checkpoint_conversion_mapping", None) or {}).items():
        if re.search(pattern, renamed):
            renamed = re.sub(pattern, replacement, renamed)
            break
    return [name, renamed, prefix + renamed, renamed.removeprefix(prefix)] if prefix else [name]


def may_be_unknown(model: Any, name: str) -> bool:
    """Older checkpoints have buffers that the class has since dropped."""
    patterns = [r"rotary_emb\.inv_freq$", *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())]
    return is_pretrained(model) and any(re.search(pattern, name) for pattern in patterns)


def may_be_missing(model: Any, name: str) -> bool:
    return is_pretrained(model) and name in (model._keys_to_ignore_on_save or ())
