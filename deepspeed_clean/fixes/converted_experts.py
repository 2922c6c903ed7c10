"""Lets AutoEP start again on a model that it has converted. It would look for the original MoE blocks, and raise."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from deepspeed.runtime.engine import DeepSpeedEngine
from torch import nn

from .._compat import auto_ep
from ..engines import wrap
from ..errors import OptionError


def apply(undo: ExitStack) -> None:
    if hasattr(DeepSpeedEngine, auto_ep.CONFIGURE):
        wrap(undo, DeepSpeedEngine, auto_ep.CONFIGURE, _configure)


def _configure(original: Callable[..., Any], engine: Any, /, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if (size := auto_ep.size_for(engine)) is None or not (layers := auto_ep.layers_in(model)):
        return original(engine, model, *args, **kwargs)
    if layers[0].ep_size != size:
        raise OptionError(
            f"An earlier engine divided this model's experts among {layers[0].ep_size} rank(s), so autoep_size cannot "
            f"be {size}. Keep the size, or load the model again."
        )
    with ExitStack() as undo:
        wrap(undo, auto_ep.block_finder(), auto_ep.FIND_BLOCKS, lambda *_: [])
        result = original(engine, model, *args, **kwargs)
    auto_ep.adopt(engine, layers)
    return result
