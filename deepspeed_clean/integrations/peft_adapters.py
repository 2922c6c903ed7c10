"""PEFT's format for a saved adapter: its names and its configuration. PEFT does the converting."""

from __future__ import annotations

import contextlib
import copy
import json
import re
import sys
import warnings
import weakref
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import nn

from .._compat import pytorch
from ..engine import extra_state, listing
from ..engine.listing import Weight
from ..errors import OptionError
from ..shards import guards
from . import peft_adapters, peft_merging
from .framework import imported

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel

_PREFIX = "base_model.model."

_loaded_beside: weakref.WeakKeyDictionary[torch.nn.Module, set[str]] = weakref.WeakKeyDictionary()

# Settings that do not change what a loaded adapter computes, or that show in the names and shapes of its tensors.
_HARMLESS = re.compile(
    "^(inference_mode|base_model|revision|task_type|auto_mapping|peft_version|fan_in|megatron|ensure_weight_tying)"
    "|^(target_|exclude_|modules_to_save|layers_|rank_pattern|r$|init_)|dropout|_config$"
)
_CHANGES_THE_BASE = re.compile("pissa|corda|astra|olora|loftq|lora_ga")


def _is_peft_model(model: PeftModel) -> bool:
    return isinstance(model, imported("peft.peft_model:PeftModel"))


def names_of(model: PeftModel) -> list[str]:
    """Return the adapters of a `PeftModel`, or those that transformers' `add_adapter` gave a model."""
    return list(model.peft_config) if _is_peft_model(model) or vars(model).get("_hf_peft_config_loaded") else []


def active(model: PeftModel) -> list[str]:
    if not names_of(model):
        return []
    return list(model.active_adapters if _is_peft_model(model) else model.active_adapters())


def was_loaded_from(model: PeftModel, folder: Path) -> bool:
    """Return whether the model that has the adapters came from this folder."""
    origin = vars(_base_of(model)).get("name_or_path", "") if names_of(model) else ""
    return bool(origin) and Path(origin).resolve() == folder.resolve()


def _base_of(model: PeftModel) -> object:
    return model.get_base_model() if _is_peft_model(model) else model


def merged(model: torch.nn.Module) -> list[list[str]]:
    """Return, for each layer, the adapters that are merged into its base weights."""
    return [list(vars(module).get("merged_adapters", ())) for module in model.modules()]


def folder_of(adapter: str, folder: Path) -> Path:
    return folder if adapter == "default" else folder / adapter


def saved_weights(model: PeftModel, adapter: str, weights: Sequence[Weight], embeddings: object) -> list[Weight]:
    """Return an adapter's weights under their names in its file. PEFT chooses them, from tensors without values."""
    config = model.peft_config[adapter]
    refusal = OptionError(
        f"PEFT computes what it saves of this {config.peft_type.value} adapter. Release the model first."
    )
    if config.is_prompt_learning:
        raise refusal
    stand_ins = {weight: weight.on_meta() for weight in weights}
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


def parameters_to_save(model: PeftModel, embeddings: object) -> list[nn.Parameter]:
    """Return the parameters that `save_pretrained` reads: the adapters' own, and those that PEFT picks beside them."""
    params = dict(model.named_parameters(remove_duplicate=False))
    wanted = [param for name, param in params.items() if not set(names_of(model)).isdisjoint(name.split("."))]
    weights = listing.of(model)
    for adapter in names_of(model):
        with contextlib.suppress(OptionError):  # What PEFT computes, it computes from the adapter's own.
            wanted += [each.tensor for each in saved_weights(model, adapter, weights, embeddings)]
    return [param for param in dict.fromkeys(wanted) if isinstance(param, nn.Parameter)]


def runs_to_save(model: PeftModel) -> bool:
    """Return whether `save_pretrained` runs a part of the model, as it does the encoder of a learnt prompt."""
    return any(model.peft_config[adapter].is_prompt_learning for adapter in names_of(model))


def files_of(model: PeftModel, weights: Sequence[Weight], stepped: Container[torch.Tensor]) -> dict[str, list[Weight]]:
    """Return what goes into each adapter's file: PEFT's choice, and what was trained beside the adapters.

    PEFT loads any weight that the file has under the model's own name.
    """
    files = {adapter: saved_weights(model, adapter, weights, "auto") for adapter in names_of(model)}
    own = {id(w.tensor) for adapter in files for w in saved_weights(model, adapter, weights, embeddings=False)}
    changing, loaded = _changing_buffers(model), _loaded_beside.get(model, ())
    trained = [
        replace(weight, names=(("" if _is_peft_model(model) else _PREFIX) + weight.name,))
        for weight in weights
        if id(weight.tensor) not in own and (weight.name in loaded or _is_trained(weight, stepped, changing))
    ]
    in_merged = {p for module in model.modules() if vars(module).get("merged_adapters") for p in module.parameters()}
    if spoiled := next((weight.name for weight in trained if weight.tensor in in_merged), None):
        raise OptionError(f"{spoiled!r} has been trained, and has an adapter merged in. Call unmerge_adapter() first.")
    for saved in files.values():
        chosen = {id(weight.tensor) for weight in saved}
        saved += (weight for weight in trained if id(weight.tensor) not in chosen)
    return files


def _is_trained(weight: Weight, stepped: Container[torch.Tensor], changing: Container[torch.Tensor]) -> bool:
    if weight.name.endswith(extra_state.KEY):
        return True
    if weight.tensor is None or weight.is_packed:
        return False
    return weight.tensor.requires_grad or weight.tensor in stepped or weight.tensor in changing


def _changing_buffers(model: torch.nn.Module) -> set[torch.Tensor]:
    """Return those that training may update, such as BatchNorm's. Those of transformers and PEFT are constants."""
    modules = (each for each in model.modules() if not type(each).__module__.startswith(("transformers", "peft.")))
    return set(pytorch.buffers_of(modules))


def note_loaded_beside(model: torch.nn.Module, names: Iterable[str]) -> None:
    """Have later saves keep these weights that came with an adapter, although they may be frozen now."""
    _loaded_beside.setdefault(model, set()).update(names)


def base_name(name: str) -> str:
    """Return what a PEFT model's base weight is called without the adapters."""
    return re.sub(r"\.(base_layer|original_module)(?=\.)", "", name.removeprefix(_PREFIX))


def unprefixed(model: PeftModel, name: str) -> str:
    return name if _is_peft_model(model) else name.removeprefix(_PREFIX)


def save_config(model: PeftModel, adapter: str, folder: Path) -> None:
    config, base = copy.deepcopy(model.peft_config[adapter]), _base_of(model)
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or vars(base).get("name_or_path") or None
    kind = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    config.save_pretrained(str(folder), auto_mapping_dict=None if config.task_type else kind)


def check_config(model: PeftModel, adapter: str, folder: Path) -> None:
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


def _settings(config: PeftConfig) -> dict[str, object]:
    every = json.loads(json.dumps(config.to_dict(), default=lambda v: sorted(v) if isinstance(v, set) else str(v)))
    settings = {name: value for name, value in every.items() if value and not _HARMLESS.search(name)}
    if _CHANGES_THE_BASE.match(str(every.get("init_lora_weights")).lower()):
        settings["init_lora_weights"] = every["init_lora_weights"]
    return settings


def as_loaded(
    model: PeftModel, adapter: str, saved: Mapping[str, torch.Tensor], expected: Sequence[Weight]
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
