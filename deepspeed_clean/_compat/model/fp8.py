"""What an engine does to a model in order to train it in FP8. The weights themselves stay in 16 bits."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from torch import nn

from .. import closures

_INNER = "_data"
_FLAT_BUFFERS = ("bit16_groups_flat", "bf16_groups_flat", "fp16_groups_flat")


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Return whether TorchAO has wrapped this weight, to quantize it anew in each matrix product."""
    return type(tensor).__module__.startswith("torchao.") and torch.is_tensor(vars(tensor).get(_INNER))


def values_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor inside a wrapper, and any other tensor itself."""
    return vars(tensor)[_INNER] if is_wrapper(tensor) else tensor


def is_slice(tensor: torch.Tensor) -> bool:
    """Return whether this is a wrapper whose values lie in a slice of another storage."""
    return is_wrapper(tensor) and not values_of(tensor).untyped_storage().resizable()


def unwrap(wrapper: torch.Tensor) -> nn.Parameter:
    """Return a plain parameter with the wrapper's memory, and the attributes that are not TorchAO's."""
    plain = nn.Parameter(values_of(wrapper).detach(), wrapper.requires_grad)
    vars(plain).update({k: v for k, v in vars(wrapper).items() if k not in (_INNER, "config", "_is_param")})
    return plain


def assign(param: torch.Tensor, values: torch.Tensor) -> None:
    """Set a parameter's `data`, and a wrapper's inner tensor with it."""
    param.data = values = values_of(values)
    if is_wrapper(param):
        vars(param)[_INNER] = values


def view_flat_buffers(optimizer: Mapping[str, Any], params: Iterable[torch.Tensor]) -> list[torch.UntypedStorage]:
    """Make each wrapper an ordinary view of the optimizer's flat buffer, and return the storages that they had.

    At each step DeepSpeed gives a wrapper a slice of that buffer's storage. A slice is a storage of its own with a
    fixed address, so it would be counted twice, and would not follow the buffer when that moves.
    """
    flats = [flat for name in _FLAT_BUFFERS for flat in optimizer.get(name) or () if flat is not None]
    slices = []
    for wrapper in filter(is_wrapper, params):
        if (view := _view_in(flats, values_of(wrapper))) is not None:
            slices.append(values_of(wrapper).untyped_storage())
            assign(wrapper, view)
        mapping = vars(wrapper).get("_hp_mapping")
        if mapping is not None and (view := _view_in(flats, values_of(mapping.lp_fragment))) is not None:
            mapping.lp_fragment = view
    return slices


def slice_again(params: Iterable[torch.Tensor]) -> None:
    """Undo `view_flat_buffers`. `torch.save` fails on a wrapper that does not start where its storage does."""
    for wrapper in filter(is_wrapper, params):
        values = values_of(wrapper)
        if start := int(values.storage_offset()) * values.element_size():
            storage = values.untyped_storage()[start : start + values.nbytes]
            assign(wrapper, values.new_empty(0).set_(storage, 0, values.shape, values.stride()))


def _view_in(flats: list[torch.Tensor], values: torch.Tensor) -> torch.Tensor | None:
    """Return a view of the same memory, if it lies in one of these buffers and is not a view of that yet."""
    for flat in flats:
        start = (values.data_ptr() - flat.data_ptr()) // flat.element_size()
        if 0 <= start < flat.numel() and flat.untyped_storage() is not values.untyped_storage():
            return flat.data[start : start + values.numel()].view(values.shape)
    return None


def uses_subchannel(engine: DeepSpeedEngine) -> bool:
    settings = getattr(vars(engine).get("_config"), "_param_dict", {})
    return bool((settings.get("quantization") or {}).get("subchannel"))


def undo_subchannel(module: nn.Module) -> None:
    """Make a layer compute in its own precision again."""
    state = vars(module)
    if "subchannel_recipe" in state and closures.is_deepspeeds(type(module)):
        object.__setattr__(module, "__class__", nn.Linear)
        del state["subchannel_recipe"]
    if "recipe" in getattr(state.get("grouped_mm_fn"), "keywords", ()):
        state["grouped_mm_fn"] = None
