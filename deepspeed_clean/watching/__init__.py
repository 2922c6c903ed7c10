"""`watch()`: explaining, and if asked curing, memory that grows during training.

evidence/ collects, judging/ finds causes and remedies/ cures them. diagnosis.py connects the three.
"""

from typing import Any

from torch import nn

from .._compat import anatomy
from ..engines import State, registry
from ..errors import DestroyedError, OptionError
from .session import Watch

__all__ = ["Watch", "watch"]


def watch(engine: nn.Module, *, remedy: bool = False) -> Watch:
    """Follow memory from now on, with no change to the training loop. It runs no collective.

    Args:
        engine: An engine, or a model that has one running.
        remedy: Cure fragmentation, garbage cycles and parameters left gathered, once they have been found.
    """
    check_remedy(remedy)
    return Watch(_engine_of(engine), remedy)


def check_remedy(remedy: object) -> None:
    if not isinstance(remedy, bool):
        raise OptionError(f"remedy must be True or False, not {remedy!r}.")


def _engine_of(thing: Any) -> Any:
    if anatomy.is_engine(thing):
        if registry.state_of(thing) is not State.RUNNING:
            raise DestroyedError("This engine has been destroyed or replaced, so there is nothing to watch.")
        return thing
    if not isinstance(thing, nn.Module):
        raise OptionError(
            f"Expected a DeepSpeed engine or its model, not {type(thing).__name__}. For a Trainer, use "
            "WatchCallback from deepspeed_clean.callbacks.transformers or deepspeed_clean.callbacks.lightning."
        )
    inside = set(map(id, thing.modules()))  # Fabric and torch.compile wrap the engine.
    found = [each for each in registry.find(State.RUNNING) if anatomy.model_of(each) is thing or id(each) in inside]
    if not found:
        raise OptionError("This model has no running DeepSpeed engine. Call watch() after deepspeed.initialize.")
    return max(found, key=lambda each: (anatomy.trains(each), anatomy.birth_order(each)))
