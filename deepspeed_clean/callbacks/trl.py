"""Sleep, and the sync of weights, for TRL's online trainers, which generate and train in turns on one GPU."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from ..errors import OptionError
from ..integrations import overrides, trl
from ..reports import Role
from ..sleeping import Folder, asleep, check_folder
from ..weights import send_weights

if TYPE_CHECKING:
    from transformers import Trainer


def sleep_while_generating(trainer: Trainer, folder: Folder = None) -> None:
    """Make a GRPO or RLOO trainer and its reference model sleep while vLLM or a `rollout_func` generates.

    The weights go last: a colocated vLLM first gets them through `send_weights`, and without vLLM they generate.

    Args:
        trainer: Every rank passes its own.
        folder: Where the state sleeps, as for `sleep`.
    """
    if (calls := trl.generation_calls(trainer)) is None:
        raise OptionError(f"Expected a TRL trainer that generates, such as GRPOTrainer, not {type(trainer).__name__}.")
    check_folder(folder)
    for owner, name, needs_weights in calls:
        overrides.remove(owner, name)
        overrides.put(owner, name, partial(_call_asleep, weakref.ref(trainer), needs_weights, folder))
    if (generation := trl.colocated(trainer)) is not None:
        overrides.put(generation, "sync_weights", _sync)


def _call_asleep(
    reference: Callable[[], Trainer],
    needs_weights: bool,
    folder: Folder,
    _: object,
    original: Callable[..., object],
    /,
    *args: object,
    **kwargs: object,
) -> object:
    trainer = reference()
    keep: tuple[Role, ...] = ("weights",) if needs_weights else ()
    if not needs_weights and (generation := trl.colocated(trainer)) is not None and trl.lacks_weights(generation):
        generation.sync_weights()  # TRL would do it in this call, when the weights are asleep.
    with asleep(trainer, keep, folder):
        return original(*args, **kwargs)


def _sync(generation: Any, _: object) -> None:
    send_weights(generation.model, generation.llm)
    trl.note_weights_sent(generation)
