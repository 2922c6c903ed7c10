"""A transformers `Trainer`, TRL's included: the engines that it holds, and its life after them.

A released Trainer saves and evaluates its plain model. Its next `train()` starts DeepSpeed again.
"""

from __future__ import annotations

import copy
import functools
import operator
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import deepspeed
from torch import nn

from .._compat import anatomy
from ..engine.model import Model
from ..engine.view import Engine, oldest_first, without_engine
from . import accelerate, overrides, slots, training_arguments, trl
from .framework import Framework, add_engine
from .slots import Reference

if TYPE_CHECKING:
    from transformers import Trainer

_HELPERS = "_deepspeed_clean_helpers"
_NOT_SEARCHED = ("train_dataset", "eval_dataset", _HELPERS)


class _Helper(NamedTuple):
    """What it takes to start a reference or reward model's engine again."""

    config: object
    paths: list[tuple[object, ...]]  # Of the slots that had the engine.


def _slots(trainer: Trainer, wanted: Callable[[object], bool]) -> list[Reference]:
    """Search the Trainer's attributes.

    Names differ from trainer to trainer (`ref_model`, `reward_funcs`, `loss.model`), so all are searched.
    """
    owners = (*TRAINER.classes(), *accelerate.ACCELERATOR.classes())
    skipped = {id(vars(trainer).get(name)) for name in _NOT_SEARCHED}
    return slots.find(trainer, wanted, lambda value: id(value) in skipped or issubclass(type(value), owners))


def _is_listed(slot: Reference) -> bool:
    """Return whether the Trainer or a callback has the value as an attribute, or directly inside one."""
    path = slot.path
    own = path[3:] if path[:2] == ("callback_handler", "callbacks") else path[path[0] == "callback_handler" :]
    return len(own) == 1 or (len(own) == 2 and slot.parent is not None and type(slot.parent.value) in (list, dict))


def _engines(trainer: Trainer) -> tuple[list[Engine], list[Engine]]:
    """Return the engines that are surely the Trainer's, and those further in, which may be someone else's too."""
    found = _slots(trainer, anatomy.is_engine)
    listed = [
        *(Engine(slot.value) for slot in found if _is_listed(slot)),
        *accelerate.prepared_engines(trainer.accelerator),
    ]
    # A callback can lead to the whole program.
    further = {Engine(slot.value) for slot in found if slot.path[0] != "callback_handler"}.difference(listed)
    return listed, oldest_first(each for each in further if not accelerate.was_prepared(each))


def _main_model(trainer: Trainer) -> nn.Module | None:
    # After each trial of an Optuna search, rank 0 sets `model` to None. Users delete it, and the others too.
    held = (getattr(trainer, name, None) for name in ("model", "deepspeed", "model_wrapped"))
    prepared = (engine.raw for engine in accelerate.prepared_engines(trainer.accelerator))
    found = next((each for each in (*held, *prepared) if each is not None), None)
    return None if found is None else without_engine(found)


def main_engines(trainer: Trainer) -> list[Engine]:
    """Return the engines on the model that is trained, oldest first."""
    main = _main_model(trainer)
    return oldest_first({each for each in _engines(trainer)[0] if each.has_model and each.model is main})


def _helpers(trainer: Trainer) -> weakref.WeakKeyDictionary[nn.Module, _Helper]:
    return vars(trainer).setdefault(_HELPERS, weakref.WeakKeyDictionary())  # type: ignore[no-any-return]


def _models(trainer: Trainer) -> list[Model]:
    main, (listed, further) = _main_model(trainer), _engines(trainer)
    found = [] if main is None else [Model(main, [])]
    for engine in listed:
        add_engine(found, engine, "helper")
    for engine in further:
        add_engine(found, engine, "unlisted")
    for model, helper in vars(trainer).get(_HELPERS, {}).items():
        if all(model is not each.given for each in found):
            is_listed = any(map(_is_listed, _slots_of(trainer, model, helper)))
            found.append(Model(model, [], "helper" if is_listed else "unlisted"))
    return found


def _slots_of(trainer: Trainer, model: nn.Module, helper: _Helper) -> list[Reference]:
    found = _slots(trainer, functools.partial(operator.is_, model))
    return [slot for slot in found if slot.path in helper.paths or _is_listed(slot)]


def forget_main_engines(trainer: Trainer) -> None:
    main, wrappers = _main_model(trainer), [vars(trainer).get(name) for name in ("deepspeed", "model_wrapped")]
    for slot in _slots(trainer, anatomy.is_engine):
        if Engine(slot.value).has_model and Engine(slot.value).model is main:
            # TRL makes its engine for precomputing again if it finds None.
            slot.put(None if _is_listed(slot) and all(slot.value is not each for each in wrappers) else main)
    for holder in (trainer, trainer.callback_handler):
        holder.model, holder.optimizer, holder.lr_scheduler = main, None, None
    trainer.model_wrapped, trainer.deepspeed = main, None
    accelerate.forget(trainer.accelerator, trainer.args.deepspeed_plugin if trainer.is_deepspeed_enabled else None)


def forget(trainer: Trainer) -> None:
    if accelerate.is_for_deepspeed(trainer.accelerator):
        forget_main_engines(trainer)
        if trainer.is_deepspeed_enabled:
            training_arguments.ready_for_reuse(trainer.args, trainer.model)
        trainer.is_deepspeed_enabled = False
        overrides.put(trainer, "train", _train)
    for slot in _slots(trainer, anatomy.is_engine):
        if record := Engine(slot.value).record:
            slot.put(record.model)
            if record.config is not None and (_is_listed(slot) or not record.trained):
                _helpers(trainer).setdefault(record.model, _Helper(record.config, [])).paths.append(slot.path)


def resume(trainer: Trainer) -> None:
    """Ready the Trainer for a new engine, as its constructor did."""
    if trainer.args.deepspeed:
        training_arguments.renew(trainer.args)
        training_arguments.set_precision(trainer.args)
        accelerate.forget(trainer.accelerator, trainer.args.deepspeed_plugin)
    accelerate.resume(trainer.accelerator)
    trainer.is_deepspeed_enabled = True


def _restart_helpers(trainer: Trainer) -> None:
    helpers = _helpers(trainer)
    for model, helper in list(helpers.items()):
        if places := _slots_of(trainer, model, helper):
            training = model.training
            engine = deepspeed.initialize(model=model, config=copy.deepcopy(helper.config))[0]
            engine.train(training)
            for slot in places:
                slot.put(engine)
        del helpers[model]


def _train(trainer: Trainer, original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    resume(trainer)
    _restart_helpers(trainer)
    overrides.remove(trainer, "train")
    return original(*args, **kwargs)


TRAINER = Framework(
    "a transformers or TRL Trainer",
    ("transformers.trainer:Trainer",),
    "callback_handler",
    _models,
    forget,
    lambda trainer: accelerate.plugins(vars(trainer)["accelerator"]),
    lambda trainer: trl.notes(trainer, _main_model(trainer)),
    lambda trainer: trl.advice(trainer, _main_model(trainer)),
)
