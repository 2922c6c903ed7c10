"""Quantized layers. Their dtype does not say what their bytes mean, and they keep tensors outside their slots."""

from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from .. import pytorch

_INT8_COPY = "CB"  # In bitsandbytes' 8-bit layers the weight itself, under another name.
_SIGNS = ("quant_state", _INT8_COPY)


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
