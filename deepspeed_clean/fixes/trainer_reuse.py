"""Lets a transformers Trainer, or its arguments, serve more than one run.

A search's next trial, a second `train()` and a retry with a smaller batch each start a new engine. The Trainer
destroys the last one and goes on using it, or keeps it while the next starts.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import TYPE_CHECKING

import torch.distributed as dist

from ..distributed import hosts, opening
from ..engine.events import apply_on_import, wrap
from ..engine.operation import operation
from ..engine.view import unreleased
from ..errors import RankError, warn
from ..integrations import accelerate, training_arguments, transformers, trl
from ..teardown import runner
from ..teardown.options import validate
from ..weights import whole

if TYPE_CHECKING:
    from transformers import Trainer


def apply(undo: ExitStack) -> None:
    apply_on_import(undo, "transformers.trainer", _wrap_trainer)


def _wrap_trainer(undo: ExitStack, module: ModuleType) -> None:
    wrappers: dict[str, Callable[..., object]] = {
        "create_accelerator_and_postprocess": _create_accelerator,
        "train": _train,
        "_inner_training_loop": _attempt,
    }
    for name in wrappers.keys() & vars(module.Trainer).keys():
        wrap(undo, module.Trainer, name, wrappers[name])


def _create_accelerator(original: Callable[..., None], trainer: Trainer, /) -> None:
    """Make way for a new Accelerator.

    accelerate refuses a plugin while it has one. New arguments would have made it forget that one.
    """
    if trainer.args.deepspeed_plugin is not None:
        accelerate.make_way()
    training_arguments.renew_if_used(trainer.args)
    with training_arguments.hiding(trainer.args, "auto_find_batch_size"):  # `_attempt` makes it work at ZeRO-3.
        original(trainer)


def _train(original: Callable[..., object], trainer: Trainer, /, *args: object, **kwargs: object) -> object:
    if trainer.is_deepspeed_enabled:
        _release_main_engines(trainer)
        if trainer.model_init is not None:
            _drop_model(trainer)
        elif warning := trl.stale_reference(trainer):
            warn(warning)
    return original(trainer, *args, **kwargs)


def _attempt(original: Callable[..., object], trainer: Trainer, /, *args: object, **kwargs: object) -> object:
    """Release the last attempt's engine. `auto_find_batch_size` tries again after each out-of-memory error."""
    if trainer.is_deepspeed_enabled:
        if getattr(trainer, "deepspeed", None) is not None:
            _check_all_failed_alike()
        _release_main_engines(trainer)
    return original(trainer, *args, **kwargs)


def _check_all_failed_alike() -> None:
    """Needs every rank. A rank that started again alone would pair its collectives with the others' last step."""
    advice = ", so auto_find_batch_size needs all of them to run out of memory in the same step"
    with operation("a retry with a smaller batch", whole.TIMEOUT) as call:
        request = opening.request(call.name, 0, None, filter(None, [dist.group.WORLD]))
        verdict = call.include(hosts.all_ranks(), advice).agree(opening.TOPIC, request, opening.decide)
        if not verdict["are_even"]:
            raise RankError(
                "The ranks ran out of memory at different points, and are out of step. Use a smaller batch."
            )


def _release_main_engines(trainer: Trainer) -> None:
    if getattr(trainer, "deepspeed", None) is None:
        return
    # A new ZeRO-3 engine takes shards, and they need no collective: the last trial may have failed on one rank.
    for engine in unreleased(transformers.main_engines(trainer)):
        runner.tear_down(engine.raw, validate("sharded"))
    transformers.forget_main_engines(trainer)
    transformers.resume(trainer)


def _drop_model(trainer: Trainer) -> None:
    """Drop the last trial's model. The attribute stays, as None: the Trainer reads it before `model_init` has run."""
    found = getattr(trainer, "model", None)
    model = weakref.ref(found) if found is not None else lambda: None
    trainer.model = trainer.model_wrapped = trainer.callback_handler.model = found = None
    if model() is not None and gc.isenabled():
        gc.collect()
