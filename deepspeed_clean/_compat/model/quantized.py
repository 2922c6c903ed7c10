"""Quantized layers. Their dtype does not say what their bytes mean, and they keep tensors outside their slots."""

import sys
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from .. import pytorch

_INT8_COPY = "CB"  # In bitsandbytes' 8-bit layers the weight itself, under another name.
_SIGNS = ("quant_state", _INT8_COPY)
MAY_REPACK = "support_avx512bf16_for_cpu"  # Of bitsandbytes' 4-bit layers.


def _is_quantized(module: nn.Module) -> bool:
    """bitsandbytes marks the layer or its weight, GPTQ and AWQ have a `qweight`, and torchao wraps the weight."""
    if vars(module).get("quant_state") is not None or "qweight" in module._buffers:
        return True
    return any(
        name == "qweight" or (param is not None and type(param) is not nn.Parameter and _is_packed(param))
        for name, param in module._parameters.items()
    )


def _is_packed(param: torch.Tensor) -> bool:
    return any(sign in vars(param) for sign in _SIGNS) or not pytorch.is_ordinary(param)


def layers_among(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return list(filter(_is_quantized, modules))


def never_cast(layers: list[nn.Module]) -> set[torch.Tensor]:
    """Packed weights, and the scales that the layers' kernels expect in one dtype."""
    return {t for t in (*pytorch.parameters_of(layers), *pytorch.buffers_of(layers)) if not t.requires_grad}


def _states(layer: nn.Module) -> list[Any]:
    """bitsandbytes' objects that hold scales and code books."""
    found = [vars(holder).get("quant_state") for holder in (layer, *pytorch.parameters_of([layer]))]
    found += [vars(layer).get("state"), *(getattr(state, "state2", None) for state in found)]
    return [state for state in found if type(state).__module__.startswith("bitsandbytes.")]


def side_slots(layer: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """The dictionary and the key of each tensor that belongs to the weight, and is no parameter or buffer."""
    for param in pytorch.parameters_of([layer]):
        yield from ((vars(param), name) for name in (_INT8_COPY, "SCB") if torch.is_tensor(vars(param).get(name)))
    for state in _states(layer):
        yield from ((vars(state), name) for name, value in list(vars(state).items()) if torch.is_tensor(value))


def follow_weight(layer: nn.Module) -> None:
    """Bring the side tensors to where the weight now is."""
    weight = dict(layer._parameters.items()).get("weight")
    for state, name in side_slots(layer) if weight is not None else ():
        assert weight is not None
        is_weight = name == _INT8_COPY and (state[name].dtype, state[name].shape) == (weight.dtype, weight.shape)
        state[name] = weight.data if is_weight else state[name].to(weight.device)


def leave_scales_with(layer: nn.Module, kept: Container[torch.Tensor]) -> None:
    """An 8-bit layer takes the scales off its weight when it first runs. A weight that outlives it needs them."""
    state = getattr(vars(layer).get("state"), "__dict__", {})
    for param in pytorch.parameters_of([layer]) if state.get("SCB") is not None else ():
        if param in kept and _INT8_COPY in vars(param):
            vars(param).update({name: state[name] for name in (_INT8_COPY, "SCB")})


def forget_side_tensors(holder: Any) -> None:
    """Of a layer or a parameter. The state objects are not emptied: a copy of the parameter shares them."""
    state = vars(holder)
    state.update({name: None for name in (*_SIGNS, "SCB") if name in state})
    if type(state.get("state")).__module__.startswith("bitsandbytes."):
        vars(state["state"]).update(
            {name: None for name, value in vars(state["state"]).items() if torch.is_tensor(value)}
        )


def is_bitsandbytes(layer: nn.Module) -> bool:
    return any(kind.__module__.startswith("bitsandbytes.") for kind in type(layer).__mro__)


def is_repacked(weight: torch.Tensor) -> bool:
    """Whether bitsandbytes has reordered it for a CPU's kernel. `state_dict()` changes it back."""
    return bool(getattr(vars(weight).get("quant_state"), "packing_format_for_cpu", False))


def _row_scales(layer: Any) -> torch.Tensor:
    scales: torch.Tensor = layer.state.SCB if layer.state.SCB is not None else layer.weight.SCB
    return scales


def dequantized_shape(layer: Any, packed_shape: torch.Size) -> torch.Size:
    """Of a bitsandbytes layer, as the next two."""
    state = vars(layer.weight).get("quant_state")
    return packed_shape if state is None else torch.Size(state.shape)


def dequantize(layer: Any, packed: torch.Tensor) -> torch.Tensor:
    """In fp32. `packed` stands for the layer's weight, which may be sharded."""
    if (state := vars(layer.weight).get("quant_state")) is None:
        return packed.float() * _row_scales(layer).to(packed.device)[:, None] * (1 / 127)
    values: torch.Tensor = sys.modules["bitsandbytes"].functional.dequantize_4bit(
        packed.to(state.absmax.device), state
    )
    return values.to(packed.device, torch.float32)


def has_whole_copy(layer: Any) -> bool:
    """An 8-bit layer computes with one, even under ZeRO-3."""
    return _INT8_COPY in vars(layer.weight)


def loader(layer: Any, saved: dict[str, torch.Tensor]) -> Callable[[], object]:
    """What gives the layer the side tensors in these entries of a `state_dict`, and its copy of the weight."""
    if (old := vars(layer.weight).get("quant_state")) is not None:
        state = type(old).from_dict({n: t for n, t in saved.items() if n.startswith("weight.")}, old.absmax.device)
        if tuple(state.shape) != tuple(old.shape):
            raise ValueError(f"it was quantized from the shape {tuple(state.shape)}, not {tuple(old.shape)}")
        return lambda: [vars(holder).update(quant_state=state) for holder in (layer, layer.weight)]
    copies = [copy for copy in (layer.state.CB, layer.weight.CB) if copy is not None and copy.numel()]
    pairs = [(_row_scales(layer), saved["SCB"]), *((copy, saved["weight"]) for copy in copies)]
    if saved["SCB"].shape != _row_scales(layer).shape:
        raise ValueError(f"it has scales of shape {tuple(saved['SCB'].shape)}")
    return lambda: [target.data.copy_(values) for target, values in pairs]
