"""Subclasses of Trainer that keep engines in places of their own."""

import collections
import dataclasses
import gc
import types
import weakref

import pytest
import transformers
from deepspeed import DeepSpeedEngine
from torch import nn

import deepspeed_clean

from rig import hugging_face as hf
from rig.setups import two_ranks
from rig.training import Setup, assert_weights, weights

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    model: object


# How to store a model, and how to get it back.
PLACES = [
    (lambda model: model, lambda kept: kept),
    (lambda model: {"a": nn.Sequential(nn.ModuleDict({"model": model}))}, lambda kept: kept["a"][0]["model"]),
    (lambda model: types.SimpleNamespace(inner=[model]), lambda kept: kept.inner[0]),
    (lambda model: (Pair(model, model), model), lambda kept: kept[0].second),
    (lambda model: collections.deque([Slotted(model)]), lambda kept: kept[0].model),
]


class Hoarding(transformers.Trainer):
    def training_step(self, model, *args, **kwargs):
        for index, (store, _) in enumerate(PLACES):
            setattr(self, f"place{index}", store(model))
        self.dead, self.cycle = weakref.proxy(nn.Identity()), [self]
        return super().training_step(model, *args, **kwargs)


def test_every_place_has_the_plain_model_afterwards(ranks):
    trainer = hf.trained(3, kind=Hoarding)
    engine = weakref.ref(trainer.deepspeed)

    deepspeed_clean.release(trainer)

    assert all(read(getattr(trainer, f"place{index}")) is trainer.model for index, (_, read) in enumerate(PLACES))
    gc.collect()
    assert engine() is None


@pytest.mark.parametrize("mode", ["auto", "discard"])
@two_ranks
def test_a_teacher_far_inside_is_released_keeps_its_weights_and_starts_again(ranks, mode):
    teacher = Setup(3, optimizer="none").start()
    trainer, expected = hf.trained(3), weights(teacher.model)
    trainer.distiller = types.SimpleNamespace(teachers=(teacher.engine,), plain=[teacher.model])

    deepspeed_clean.release(trainer, weights=mode)

    assert trainer.distiller.teachers == (teacher.model,)
    deepspeed_clean.release(teacher.model)
    assert_weights(teacher.model, expected)
    if mode == "auto":
        trainer.train()
        assert isinstance(trainer.distiller.teachers[0], DeepSpeedEngine)
        assert trainer.distiller.plain == [teacher.model]


def test_engines_that_are_not_the_trainers_go_on(ranks):
    other, raw = hf.trained(2), Setup(2).trained()
    trainer, callback = hf.trained(2), transformers.TrainerCallback()
    callback.experiment = types.SimpleNamespace(engines=[raw.engine])
    trainer.add_callback(callback)
    trainer.related = types.SimpleNamespace(trainer=other, engines=[other.deepspeed], function=lambda: raw.engine)

    deepspeed_clean.release(trainer, weights="discard")

    assert raw.train(1)
    assert other.evaluate()["eval_loss"] > 0
    assert len(deepspeed_clean.live_engines()) == 2
