"""PEFT's format for a saved adapter: its names and its configuration."""

import copy
import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch

from ..errors import OptionError
from ..weights import guards, listing
from ..weights.listing import Weight
from .framework import imported

_PREFIX = "base_model.model."

# What a layer knows about its adapters, besides their weights.
MODULE_STATE = ("merged_adapters", "_caches", "_disable_adapters", "_active_adapter", "active_adapter", "scaling")


def _is_peft_model(model: Any) -> bool:
    return isinstance(model, imported("peft.peft_model:PeftModel"))


def names_of(model: Any) -> list[str]:
    """The adapters of a `PeftModel`, or those that transformers' `add_adapter` gave a model."""
    return list(model.peft_config) if _is_peft_model(model) or vars(model).get("_hf_peft_config_loaded") else []


def active(model: Any) -> str | None:
    if not names_of(model):
        return None
    return str(model.active_adapters[0] if _is_peft_model(model) else model.active_adapters()[0])


def merged(model: torch.nn.Module) -> list[list[str]]:
    """For each layer, the adapters that are merged into its base weights."""
    return [list(vars(module).get("merged_adapters", ())) for module in model.modules()]


def folder_of(adapter: str, folder: Path) -> Path:
    return folder if adapter == "default" else folder / adapter


def saved_weights(
    model: Any, adapter: str, weights: Sequence[Weight], embeddings: Literal["auto", False]
) -> list[Weight]:
    """Under the names that they have in its file. PEFT chooses them, from tensors without values."""
    config = model.peft_config[adapter]
    refusal = OptionError(
        f"PEFT computes what it saves of this {config.peft_type.value} adapter. Release the model first."
    )
    if config.is_prompt_learning:
        raise refusal
    stand_ins = {weight: torch.empty(weight.shape, device="meta") for weight in weights}
    state = {name: stand_ins[weight] for weight in weights for name in weight.names}
    with guards.listing_names(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That it includes the embeddings.
        chosen = sys.modules["peft"].get_peft_model_state_dict(model, state, adapter, save_embedding_layers=embeddings)
    by_stand_in = {id(stand_in): weight for weight, stand_in in stand_ins.items()}
    if not all(id(stand_in) in by_stand_in for stand_in in chosen.values()):
        raise refusal
    prefix = "" if _is_peft_model(model) else _PREFIX
    return [
        replace(by_stand_in[id(stand_in)], names=(prefix + listing.without_silent_wrappers(name),))
        for name, stand_in in chosen.items()
    ]


def base_name(name: str) -> str:
    """What a PEFT model's base weight is called without the adapters."""
    return name.removeprefix(_PREFIX).replace(".base_layer.", ".").replace(".original_module.", ".")


def unprefixed(model: Any, name: str) -> str:
    return name if _is_peft_model(model) else name.removeprefix(_PREFIX)


def save_config(model: Any, adapter: str, folder: Path) -> None:
    config, base = (
        copy.deepcopy(model.peft_config[adapter]),
        model.get_base_model() if _is_peft_model(model) else model,
    )
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or vars(base).get("name_or_path") or None
    kind = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    config.save_pretrained(str(folder), auto_mapping_dict=None if config.task_type else kind)
