"""Sleep for TRL's online trainers, which generate and train in turns on one GPU."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..errors import OptionError
from ..integrations import trl
from ..reports import Role
from ..sleeping import asleep

if TYPE_CHECKING:
    from transformers import Trainer


def sleep_while_generating(trainer: Trainer) -> None:
    """Make a GRPO or RLOO trainer and its reference model sleep while vLLM or a `rollout_func` generates.

    The weights go last: TRL first hands them to vLLM, and without vLLM it generates with them.
    """
    if (calls := trl.generation_calls(trainer)) is None:
        raise OptionError(f"Expected a TRL trainer that generates, such as GRPOTrainer, not {type(trainer).__name__}.")
    for owner, name, needs_weights in calls:
        original = getattr(owner, name)
        if not (isinstance(original, functools.partial) and original.func is _call_asleep):
            keep: tuple[Role, ...] = ("weights",) if needs_weights else ()
            setattr(owner, name, functools.partial(_call_asleep, trainer, keep, original))


def _call_asleep(
    trainer: Trainer, keep: tuple[Role, ...], original: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    with asleep(trainer, keep):
        return original(*args, **kwargs)
