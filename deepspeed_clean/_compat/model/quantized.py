"""Quantized layers. Their dtype does not say what their bytes mean, and they keep tensors outside their slots."""

import sys
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from .. import pytorch
from . import fp8

_INT8_COPY = "CB"  # In bitsandbytes' 8-bit layers the weight itself, under another name.
# For each kind of packed weight, the attributes of its parameter that hold the scales: tensors, or objects that have
# tensors. The first one marks the kind. Every verb counts, moves, records and discards these with the weight.
_KINDS = {
    "bitsandbytes 4-bit": ("quant_state",),
    "bitsandbytes 8-bit": (_INT8_COPY, "SCB"),
}
SIDE_ATTRIBUTES = tuple(name for names in _KINDS.values() for name in names)
_SIGNS = frozenset(names[0] for names in _KINDS.values())
_PACKED_DTYPES = (torch.int8, torch.uint8, torch.int32)
_REPACKED = "packing_format_for_cpu"
MAY_REPACK = "support_avx512bf16_for_cpu"  # Of bitsandbytes' 4-bit layers.


def _is_quantized(module: nn.Module) -> bool:
    """Return whether a layer has packed weights.

    bitsandbytes marks the layer or its weight, and torchao wraps the weight. Others are known by their tensors.
    """
    if vars(module).get("quant_state") is not None:
        return True
    tensors = {name: t for name, t in (*module._parameters.items(), *module._buffers.items()) if t is not None}
    has_scales = any("scale" in name for name in tensors)
    return any(
        name.startswith(("qweight", "weight_scale"))
        or (tensor.dtype.itemsize == 1 and tensor.is_floating_point())
        or (has_scales and tensor.dtype in _PACKED_DTYPES)
        or (name in module._parameters and _is_packed(tensor))
        for name, tensor in tensors.items()
    )


def _is_packed(param: torch.Tensor) -> bool:
    if not _SIGNS.isdisjoint(vars(param)):
        return True
    return type(param) is not nn.Parameter and not pytorch.is_ordinary(fp8.values_of(param))


def layers_among(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return list(filter(_is_quantized, modules))


def never_cast(layers: list[nn.Module]) -> set[torch.Tensor]:
    """Return the packed weights, and the scales that the layers' kernels expect in one dtype."""
    named = (pair for layer in layers for pair in (*layer._parameters.items(), *layer._buffers.items()))
    return {t for name, t in named if t is not None and (not t.requires_grad or "scale" in name)}


def side_slots(layer: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield the dictionary and the key of each tensor that belongs to the weight, and is no parameter or buffer."""
    own = (vars(layer).get(name) for name in ("quant_state", "state"))
    states = [state for state in own if type(state).__module__.startswith("bitsandbytes.")]
    for holder in (vars(param) for param in layer._parameters.values() if param is not None):
        for name in filter(holder.__contains__, SIDE_ATTRIBUTES):
            if torch.is_tensor(holder[name]):
                yield holder, name
            elif hasattr(holder[name], "__dict__"):
                states.append(holder[name])
    for state in (*states, *filter(None, (getattr(state, "state2", None) for state in states))):
        yield from ((vars(state), name) for name, value in list(vars(state).items()) if torch.is_tensor(value))


def follow_weight(layer: nn.Module) -> None:
    """Bring the side tensors to where the weight now is."""
    weight = dict(layer._parameters.items()).get("weight")
    for state, name in side_slots(layer) if weight is not None else ():
        assert weight is not None
        is_weight = name == _INT8_COPY and (state[name].dtype, state[name].shape) == (weight.dtype, weight.shape)
        state[name] = weight.data if is_weight else state[name].to(weight.device)


def leave_scales_with(layer: nn.Module, kept: Container[torch.Tensor]) -> None:
    """Give the scales back to a weight that is kept.

    An 8-bit layer takes the scales off its weight when it first runs. A weight that outlives it needs them.
    """
    state = getattr(vars(layer).get("state"), "__dict__", {})
    for param in pytorch.parameters_of([layer]) if state.get("SCB") is not None else ():
        if param in kept and _INT8_COPY in vars(param):
            vars(param).update({name: state[name] for name in (_INT8_COPY, "SCB")})


def forget_side_tensors(holder: object) -> None:
    """Drop a layer's or a parameter's scales.

    The state objects are not emptied: a copy of the parameter shares them.
    """
    state = vars(holder)
    state.update({name: None for name in SIDE_ATTRIBUTES if name in state})
    if type(state.get("state")).__module__.startswith("bitsandbytes."):
        vars(state["state"]).update(
            {name: None for name, value in vars(state["state"]).items() if torch.is_tensor(value)}
        )


def is_bitsandbytes(layer: nn.Module) -> bool:
    return any(kind.__module__.startswith("bitsandbytes.") for kind in type(layer).__mro__)


def is_repacked_unlike_its_shard(weight: Any) -> bool:
    """Return whether bitsandbytes has reordered a ZeRO-3 weight's scales for a CPU's kernel since it was sharded."""
    state: Any = vars(weight).get("quant_state")
    return getattr(state, _REPACKED, False) and tuple(weight.ds_shape) != _repacked_shape(state)


def _repacked_shape(state: Any) -> tuple[int, int]:
    return state.shape[0], state.shape[1] // 2


def undo_repacking(weight: Any) -> None:
    """Put a 4-bit weight and its scales back in their first order. The scales stay rounded to bf16."""
    state: Any = vars(weight).get("quant_state")
    if getattr(state, _REPACKED, False):
        inverse = sys.modules["bitsandbytes"].functional._convert_weight_packed_for_cpu_inverse
        if "ds_tensor" not in vars(weight):
            weight.data = inverse(weight.data, state)[0]
        elif is_repacked_unlike_its_shard(weight):
            inverse(torch.zeros(_repacked_shape(state), dtype=torch.uint8, device="cpu"), state)
            weight.data = weight.ds_tensor.new_empty(0)
    # The inverse, which `state_dict()` calls too, leaves the scales transposed unless they are nested.
    if getattr(state, _REPACKED, None) is False and state.absmax.dim() == 2:
        state.absmax = state.absmax.T.reshape(-1).float()


def _row_scales(layer: Any) -> torch.Tensor:
    scales: torch.Tensor = layer.state.SCB if layer.state.SCB is not None else layer.weight.SCB
    return scales


def dequantized_shape(layer: Any, packed_shape: torch.Size) -> torch.Size:
    """Return the shape of a bitsandbytes layer's weight before it was packed."""
    state = vars(layer.weight).get("quant_state")
    return packed_shape if state is None else torch.Size(state.shape)


def dequantize(layer: Any, packed: torch.Tensor) -> torch.Tensor:
    """Return a bitsandbytes layer's weight in fp32. `packed` stands for the layer's own, which may be sharded."""
    if (state := vars(layer.weight).get("quant_state")) is None:
        return packed.float() * _row_scales(layer).to(packed.device)[:, None] * (1 / 127)
    values: torch.Tensor = sys.modules["bitsandbytes"].functional.dequantize_4bit(
        packed.to(state.absmax.device), state
    )
    return values.to(packed.device, torch.float32)


def has_whole_copy(layer: nn.Module) -> bool:
    """Return whether a bitsandbytes layer computes with a whole copy of its weight, as 8-bit ones do under ZeRO-3."""
    return _INT8_COPY in vars(layer.weight)


def loader(layer: Any, saved: dict[str, torch.Tensor]) -> Callable[[], object]:
    """Return a function that gives the layer the side tensors in these entries, and its copy of the weight."""
    if (old := vars(layer.weight).get("quant_state")) is not None:
        try:
            state = type(old).from_dict({n: t for n, t in saved.items() if n.startswith("weight.")}, old.absmax.device)
        except (ValueError, KeyError, AssertionError, AttributeError) as error:
            raise ValueError("its quant_state is damaged or incomplete") from error
        if tuple(state.shape) != tuple(old.shape):
            raise ValueError(f"it was quantized from the shape {tuple(state.shape)}, not {tuple(old.shape)}")
        return lambda: [vars(holder).update(quant_state=state) for holder in (layer, layer.weight)]
    copies = [copy for copy in (layer.state.CB, layer.weight.CB) if copy is not None and copy.numel()]
    pairs = [(_row_scales(layer), saved["SCB"]), *((copy, saved["weight"]) for copy in copies)]
    if saved["SCB"].shape != _row_scales(layer).shape:
        raise ValueError(f"it has scales of shape {tuple(saved['SCB'].shape)}")
    return lambda: [target.data.copy_(values) for target, values in pairs]
