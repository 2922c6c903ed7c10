"""Sleep for TRL's online trainers, which generate and train in turns on one GPU."""

import functools
from collections.abc import Callable
from typing import Any

from ..errors import OptionError
from ..integrations import trl
from ..moving import asleep


def sleep_while_generating(trainer: Any) -> None:
    """From now on, a GRPO or RLOO trainer and its reference model sleep while vLLM or a `rollout_func` generates.

    The weights go last: TRL first hands them to vLLM, and without vLLM it generates with them.
    """
    if (calls := trl.generation_calls(trainer)) is None:
        raise OptionError(f"Expected a TRL trainer that generates, such as GRPOTrainer, not {type(trainer).__name__}.")
    for owner, name, needs_weights in calls:
        original = getattr(owner, name)
        if not (isinstance(original, functools.partial) and original.func is _call_asleep):
            setattr(owner, name, functools.partial(_call_asleep, trainer, ("weights",) * needs_weights, original))


def _call_asleep(trainer: Any, keep: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with asleep(trainer, keep):
        return original(*args, **kwargs)
