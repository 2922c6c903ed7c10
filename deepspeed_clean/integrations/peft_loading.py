"""Reading a saved adapter as PEFT would. It does the converting."""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .._compat import pytorch
from ..errors import OptionError
from ..weights import guards
from ..weights.listing import Weight
from . import peft_adapters, peft_merging

# Settings that do not change what a loaded adapter computes, or that show in the names and shapes of its tensors.
_HARMLESS = re.compile(
    "^(inference_mode|base_model|revision|task_type|auto_mapping|peft_version|fan_in|megatron|ensure_weight_tying)"
    "|^(target_|exclude_|modules_to_save|layers_|rank_pattern|r$|init_)|dropout|_config$"
)
_CHANGES_THE_BASE = re.compile("pissa|corda|astra|olora|loftq|lora_ga")


def check_config(model: Any, adapter: str, folder: Path) -> None:
    """Raise if the adapter that is saved in the folder would compute something else with this one's settings."""
    try:
        saved = sys.modules["peft"].PeftConfig.from_pretrained(str(folder))
    except (KeyError, TypeError, ValueError) as error:
        raise OptionError(f"The adapter's configuration in {folder} cannot be read: {error}.") from error
    if converting := sys.modules.get("peft.utils.transformers_weight_conversion"):
        converting.convert_peft_config_for_transformers(saved, peft_merging.base_model_of(model), None)
    theirs, ours = _settings(saved), _settings(model.peft_config[adapter])
    for name in sorted(theirs.keys() | ours.keys(), key=lambda name: (name != "peft_type", name)):
        if theirs.get(name) != ours.get(name):
            raise OptionError(
                f"The adapter in {folder} has {name}={theirs.get(name)!r}, and the model's {adapter!r} has "
                f"{ours.get(name)!r}. Build the model with the saved configuration."
            )


def _settings(config: Any) -> dict[str, Any]:
    every = json.loads(json.dumps(config.to_dict(), default=lambda v: sorted(v) if isinstance(v, set) else str(v)))
    settings = {name: value for name, value in every.items() if value and not _HARMLESS.search(name)}
    if _CHANGES_THE_BASE.match(str(every.get("init_lora_weights")).lower()):
        settings["init_lora_weights"] = every["init_lora_weights"]
    return settings


def as_loaded(
    model: Any, adapter: str, saved: Mapping[str, torch.Tensor], expected: Sequence[Weight]
) -> dict[str, torch.Tensor]:
    """Return the tensors that PEFT would give the model's `load_state_dict`. `expected` are those of its own file."""
    # PEFT raises a KeyError for a missing copy of a module. The caller reports all that is missing.
    lacking = {w.name: w.on_meta() for w in expected if w.name not in saved and "lora_" not in w.name}
    state = {peft_adapters.unprefixed(model, name): tensor for name, tensor in {**lacking, **saved}.items()}
    given: dict[str, torch.Tensor] = {}
    stand_in = pytorch.with_methods(model, load_state_dict=lambda tensors, **_: given.update(tensors))
    try:
        with guards.listing_names():
            sys.modules["peft"].set_peft_model_state_dict(stand_in, state, adapter)
    except (KeyError, RuntimeError, ValueError) as error:
        raise OptionError(f"PEFT cannot convert the saved adapter: {type(error).__name__}: {error}.") from error
    placeholders = set(lacking.values())
    return {name: tensor for name, tensor in given.items() if tensor not in placeholders}
