"""A PEFT model's weights as those of its base model, with the active LoRA adapters merged.

PEFT's own `merge` runs on a copy of each layer that has the gathered tensors, so the live weights stay as they are.
"""

import collections
import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .._compat import quantized
from ..engine import extra_state, listing
from ..engine.listing import Unit, Weight
from ..errors import OptionError
from .framework import imported

_MERGEABLE = {
    *(
        f"peft.tuners.lora.layer.{name}"
        for name in ("Linear", "Embedding", "Conv1d", "Conv2d", "Conv3d", "ParamWrapper")
    ),
    *(f"peft.tuners.lora.bnb.{name}" for name in ("Linear4bit", "Linear8bitLt")),
}
_PEFT_MODEL = "peft.peft_model:PeftModel"
_LAYER = "peft.tuners.tuners_utils:BaseTunerLayer"
_SAVED_MODULE = "peft.utils.other:ModulesToSaveWrapper"


def _is(module: nn.Module, path: str) -> bool:
    return isinstance(module, imported(path))


def base_model_of(model: Any) -> nn.Module:
    return listing.unwrapped(model.get_base_model()) if _is(model, _PEFT_MODEL) else model


def has_adapters(model: nn.Module) -> bool:
    return any(_is(module, _PEFT_MODEL) or _is(module, _LAYER) for module in model.modules())


def inputs_by_weight(model: nn.Module) -> dict[nn.Parameter, list[nn.Parameter]]:
    """Return, for each weight that has adapters, the parameters from which its merged value is computed."""
    found: dict[nn.Parameter, list[nn.Parameter]] = {}
    for layer in (module for module in model.modules() if _is(module, _LAYER)):
        params = list(layer.parameters())
        for weight in _chain(layer)[-1].parameters():
            found[weight] = list(dict.fromkeys([*found.get(weight, ()), *params]))
    return found


def _refusal(what: str) -> OptionError:
    return OptionError(
        f"merge_adapters=True cannot merge {what}. Pass False, or release the model and let PEFT merge it."
    )


def units(model: nn.Module, weights: Sequence[Weight]) -> list[Unit]:
    """Return units that give the merged weights. bitsandbytes' layers are dequantized, also those with no adapter."""
    _check(model, weights)
    by_holder: dict[str, list[tuple[str, Weight]]] = collections.defaultdict(list)
    for weight in weights:
        for name in weight.names:
            by_holder[name.rpartition(".")[0]].append((name.rpartition(".")[2], weight))
    by_tensor = {weight.tensor: weight for weight in weights if weight.tensor is not None}
    floats = collections.Counter(weight.dtype for weight in weights if weight.can_cast and ".lora_" not in weight.name)
    dtype = max(floats, key=floats.__getitem__, default=torch.float32)
    plain = listing.namer(model)
    found: dict[object, Unit] = {}
    for module, path, prefix in _layers(model, "", ""):
        path, prefix = plain(path).removesuffix("."), plain(prefix)
        if _is(module, _LAYER) or (quantized.is_bitsandbytes(module) and quantized.layers_among([module])):
            found[prefix] = _merging(module, prefix, by_tensor, dtype)
            continue
        for name, weight in by_holder[path]:
            if weight.is_packed and name != extra_state.KEY:
                raise _refusal(f"a model with {type(module).__name__} layers")
            names = found[weight].outputs[0].names if weight in found else ()
            found[weight] = Unit([weight], [replace(weight, names=(*names, prefix + name))])
    return list(found.values())


def _check(model: nn.Module, weights: Sequence[Weight]) -> None:
    if any(weight.split for weight in weights):
        raise _refusal("a model under tensor, expert or pipeline parallelism")
    plain = listing.namer(model)
    paths = {plain(f"{path}.") for path, _ in model.named_modules(remove_duplicate=False)}
    for weight in weights:
        if not weight.is_packed and f"{weight.name.rpartition('.')[0]}." not in paths:
            raise _refusal(f"a model whose state_dict() renames weights, such as {weight.name!r}")


def _layers(module: Any, path: str, prefix: str) -> Iterator[tuple[nn.Module, str, str]]:
    """Yield the modules that remain when PEFT's wrappers are gone, with their prefixes before and after."""
    if _is(module, _PEFT_MODEL):
        config = module.active_peft_config
        if config.is_prompt_learning or config.peft_type != "LORA" or getattr(config, "layer_replication", None):
            raise _refusal(
                "LORA adapters with layer_replication"
                if config.peft_type == "LORA"
                else f"{config.peft_type.value} adapters"
            )
        yield from _layers(module.base_model.model, f"{path}base_model.model.", prefix)
    elif _is(module, _SAVED_MODULE):
        active = getattr(module, "active_adapters", None) or [module.active_adapter]
        chosen = [
            name
            for name in active
            if isinstance(name, str) and name in module.modules_to_save and not module.disable_adapters
        ]
        inner = f"modules_to_save.{chosen[0]}" if chosen else "original_module"
        yield from _layers(module.get_submodule(inner), f"{path}{inner}.", prefix)
    elif type(module).__module__.startswith("peft.") and not _is(module, _LAYER):
        raise _refusal(f"PEFT's {type(module).__name__}")
    else:
        yield module, path, prefix
        for name, child in module._modules.items() if not _is(module, _LAYER) else ():
            if child is not None:
                yield from _layers(child, f"{path}{name}.", f"{prefix}{name}.")


def _chain(layer: Any) -> list[Any]:
    """Return the adapter layers, from the outermost, and then the model's own layer."""
    return [layer, *_chain(layer.base_layer)] if _is(layer, _LAYER) else [layer]


def _merging(layer: nn.Module, prefix: str, by_tensor: Mapping[torch.Tensor, Weight], dtype: torch.dtype) -> Unit:
    *adapters, base = _chain(layer)
    for each in adapters:
        if f"{type(each).__module__}.{type(each).__name__}" not in _MERGEABLE:
            raise _refusal(f"{type(each).__module__}.{type(each).__name__}")
        for variant in map(type, getattr(each, "lora_variant", {}).values()):
            if not variant.__name__.startswith("Dora"):
                raise _refusal(variant.__name__)
    is_quantized = bool(quantized.layers_among([base]))
    if is_quantized and not quantized.is_bitsandbytes(base):
        raise _refusal(f"into a quantized {type(base).__name__}")
    inputs = [by_tensor[each] for each in (*layer.parameters(), *layer.buffers()) if each in by_tensor]
    outputs = []
    for name, tensor in (*base.named_parameters(), *base.named_buffers()):
        if (weight := by_tensor.get(tensor)) is not None:
            if weight.is_packed:
                weight = replace(
                    weight, shape=quantized.dequantized_shape(base, weight.shape), dtype=dtype, is_packed=False
                )
            outputs.append(replace(weight, names=(prefix + name,)))
    names = [weight.name.removeprefix(prefix) for weight in outputs]
    return Unit(inputs, outputs, functools.partial(_merge, layer, inputs, names, is_quantized))


def _merge(
    layer: nn.Module, inputs: list[Weight], names: list[str], is_quantized: bool, values: list[torch.Tensor]
) -> list[torch.Tensor]:
    wholes = dict(zip((weight.tensor for weight in inputs), values, strict=True))
    if is_quantized:
        live = _chain(layer)[-1]
        wholes[live.weight] = quantized.dequantize(live, wholes[live.weight])
    *adapters, base = _chain(_copy_with(layer, wholes))
    for each in adapters:
        if is_quantized:  # Its own `merge` would quantize the result again.
            each.__class__ = imported("peft.tuners.lora.layer:Linear")[0]
        unmerged = [name for name in each.active_adapters if name not in each.merged_adapters]
        if unmerged and not each.disable_adapters:
            with torch.autocast(values[0].device.type, enabled=False):
                each.merge(adapter_names=unmerged)
    tensors = dict([*base.named_parameters(), *base.named_buffers()])
    return [tensors[name].data.contiguous() for name in names]


def _copy_with(module: nn.Module, wholes: Mapping[Any, torch.Tensor]) -> Any:
    """Return a copy without hooks, whose lists and dictionaries are its own."""
    made = object.__new__(type(module))
    vars(made).update({name: copy.copy(v) if type(v) in (list, dict) else v for name, v in vars(module).items()})
    nn.Module.__init__(made)
    made.training = module.training
    params = module._parameters.items()
    made._parameters.update({name: p if p is None else nn.Parameter(wholes[p], False) for name, p in params})
    made._buffers.update({name: wholes.get(buffer, buffer) for name, buffer in module._buffers.items()})
    made._modules.update(
        {name: child if child is None else _copy_with(child, wholes) for name, child in module._modules.items()}
    )
    return made
