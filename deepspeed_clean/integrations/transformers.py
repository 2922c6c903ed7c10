"""A transformers `Trainer`, TRL's included: the engines that it holds, and its life after them.

A released Trainer saves and evaluates its plain model. Its next `train()` starts DeepSpeed again.
"""

import copy
import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import deepspeed

from .._compat import anatomy
from ..engines import registry
from ..engines.tombstone import record_of
from . import accelerate, overrides
from .framework import Framework, ManagedModel, add_engine

_HELPERS = "_deepspeed_clean_helpers"


def _slots(trainer: Any, wanted: Callable[[Any], bool]) -> list[tuple[Any, Any, Any]]:
    """Container, key and value of what is wanted, in the places where a Trainer may keep an engine.

    TRL's names differ from trainer to trainer (`ref_model`, `teacher_models`, `reward_funcs`), so all are searched.
    """
    holders = (trainer, trainer.callback_handler, *trainer.callback_handler.callbacks)
    states = [getattr(holder, "__dict__", {}) for holder in holders]
    inner = [value for state in states for value in state.values() if type(value) in (list, dict)]
    return [
        (container, key, value)
        for container in (*states, *inner)
        for key, value in (container.items() if isinstance(container, dict) else enumerate(container))
        if wanted(value)
    ]


def _engines(trainer: Any) -> list[Any]:
    held = [value for _, _, value in _slots(trainer, anatomy.is_engine)]
    return [*held, *accelerate.prepared_engines(trainer.accelerator)]


def _main_model(trainer: Any) -> Any:
    # After each trial of an Optuna search, rank 0 sets `model` to None. Users delete it, and the others too.
    held = (getattr(trainer, name, None) for name in ("model", "deepspeed", "model_wrapped"))
    found = next(
        (each for each in (*held, *accelerate.prepared_engines(trainer.accelerator)) if each is not None), None
    )
    return registry.model_of(found) if anatomy.is_engine(found) else found


def main_engines(trainer: Any) -> list[Any]:
    """The engines on the model that is trained, oldest first."""
    main = _main_model(trainer)
    return sorted({each for each in _engines(trainer) if registry.model_of(each) is main}, key=anatomy.birth_order)


def _helpers(trainer: Any) -> "weakref.WeakKeyDictionary[Any, Any]":
    """For each reference or reward model that has had an engine, that engine's configuration."""
    return vars(trainer).setdefault(_HELPERS, weakref.WeakKeyDictionary())  # type: ignore[no-any-return]


def _managed_models(trainer: Any) -> list[ManagedModel]:
    main = _main_model(trainer)
    found = [] if main is None else [ManagedModel(main)]
    for engine in _engines(trainer):
        add_engine(found, engine, "helper")
    released = [model for model in vars(trainer).get(_HELPERS, ()) if all(model is not h.model for h in found)]
    return found + [ManagedModel(model, "helper") for model in released]


def forget_main_engines(trainer: Any) -> None:
    main = _main_model(trainer)
    for container, key, value in _slots(trainer, anatomy.is_engine):
        if registry.model_of(value) is main:
            container[key] = None
    for holder in (trainer, trainer.callback_handler):
        holder.model, holder.optimizer, holder.lr_scheduler = main, None, None
    trainer.model_wrapped, trainer.deepspeed = main, None
    accelerate.forget(trainer.accelerator, trainer.args.deepspeed_plugin)


def forget(trainer: Any) -> None:
    if accelerate.is_for_deepspeed(trainer.accelerator):
        forget_main_engines(trainer)
        trainer.is_deepspeed_enabled = False
        overrides.put(trainer, "train", _train)
    for container, key, value in _slots(trainer, anatomy.is_engine):
        if record := record_of(value):
            model = container[key] = record.living_model()
            if model is not None and record.config is not None:
                _helpers(trainer)[model] = record.config


def resume(trainer: Any) -> None:
    """Ready the Trainer for a new engine, as its constructor did."""
    from accelerate.utils import DeepSpeedPlugin
    from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

    args = trainer.args
    if args.deepspeed:  # The last run filled in what was "auto", and an evaluation deleted the optimizer's section.
        args.hf_deepspeed_config = HfTrainerDeepSpeedConfig(args.deepspeed)
        args.hf_deepspeed_config.trainer_config_process(args)
        args.deepspeed_plugin = DeepSpeedPlugin(hf_ds_config=args.hf_deepspeed_config)
        args.deepspeed_plugin.set_mixed_precision(args.mixed_precision)
        accelerate.forget(trainer.accelerator, args.deepspeed_plugin)
    accelerate.resume(trainer.accelerator)
    trainer.is_deepspeed_enabled = True


def _restart_helpers(trainer: Any) -> None:
    helpers = _helpers(trainer)
    for model, config in list(helpers.items()):
        if places := _slots(trainer, functools.partial(operator.is_, model)):
            training = model.training
            engine = deepspeed.initialize(model=model, config=copy.deepcopy(config))[0]
            engine.train(training)
            for container, key, _ in places:
                container[key] = engine
        del helpers[model]


def _train(trainer: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    resume(trainer)
    _restart_helpers(trainer)
    overrides.remove(trainer, "train")
    return original(*args, **kwargs)


TRAINER = Framework(
    "a transformers or TRL Trainer",
    ("transformers.trainer:Trainer",),
    _managed_models,
    forget,
    lambda trainer: accelerate.plugins(trainer.accelerator),
)
