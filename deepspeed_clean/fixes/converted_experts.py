"""Lets AutoEP start again on a model that it has converted. It would look for the original MoE blocks, and raise."""

from collections.abc import Callable
from contextlib import ExitStack

from deepspeed.runtime.engine import DeepSpeedEngine
from torch import nn

from .._compat import features
from ..engine.events import wrap
from ..errors import OptionError


def apply(undo: ExitStack) -> None:
    if hasattr(DeepSpeedEngine, features.CONFIGURES_AUTO_EP):
        wrap(undo, DeepSpeedEngine, features.CONFIGURES_AUTO_EP, _configure)


def _configure(
    original: Callable[..., object], engine: DeepSpeedEngine, /, model: nn.Module, *args: object, **kwargs: object
) -> object:
    if (size := features.auto_ep_size(engine)) is None or not (layers := features.auto_ep_layers(model)):
        return original(engine, model, *args, **kwargs)
    if layers[0].ep_size != size:
        raise OptionError(
            f"An earlier engine divided this model's experts among {layers[0].ep_size} rank(s), so autoep_size cannot "
            f"be {size}. Keep the size, or load the model again."
        )
    with ExitStack() as undo:
        wrap(undo, features.auto_ep_class(), features.FINDS_MOE_BLOCKS, lambda *_: [])
        result = original(engine, model, *args, **kwargs)
    features.adopt_auto_ep_layers(engine, layers)
    return result
