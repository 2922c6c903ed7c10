"""Warns when the `state_dict` of a ZeRO-3 model is taken to be saved. Its tensors are empty placeholders."""

import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType

from torch import nn

from .._compat import partitions
from ..engine.events import wrap
from ..errors import DeepSpeedCleanWarning

# These take a `state_dict` for its names, or beside the shards, except in the functions that save it.
_LIBRARIES = {
    "accelerate",
    "deepspeed",
    "deepspeed_clean",
    "lightning",
    "lightning_fabric",
    "peft",
    "pytorch_lightning",
    "torch",
    "transformers",
    "trl",
}
_SAVERS = {"save_pretrained", "get_peft_model_state_dict"}


def apply(undo: ExitStack) -> None:
    wrap(undo, nn.Module, "state_dict", _state_dict)


def _state_dict(original: Callable[..., object], module: nn.Module, /, *args: object, **kwargs: object) -> object:
    state = original(module, *args, **kwargs)
    if not args and kwargs.get("destination") is None and (count := _placeholders(module)):
        frame: FrameType = sys._getframe(2)
        is_saving, level = frame.f_code.co_name in _SAVERS, 3
        while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
            frame, level = frame.f_back, level + 1
        if is_saving or level == 3:
            warnings.warn(
                f"Under ZeRO-3, {count} of this model's weights are empty in its state_dict(), and saving that loses "
                "them. Call deepspeed_clean.save_weights(model, folder) on every rank, or iter_weights(model).",
                DeepSpeedCleanWarning,
                stacklevel=level,
            )
    return state


def _placeholders(module: nn.Module) -> int:
    """Count the empty weights that would be saved. PEFT saves only what is trained."""
    empty = [param for param in module.parameters() if partitions.is_partitioned(param) and not param.numel()]
    return sum(param.requires_grad or not hasattr(module, "peft_config") for param in empty)
