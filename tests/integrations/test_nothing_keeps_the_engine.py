"""A destroyed engine keeps its model. So nothing but its user may keep the engine."""

import gc
import weakref

import pytest

import deepspeed_clean

from rig import hugging_face as hf
from rig import lit


def with_trainer():
    trainer = hf.trained(3)
    return trainer, trainer.model_wrapped


def with_accelerator():
    accelerator = hf.accelerator(3)
    return accelerator, hf.prepared(accelerator, hf.llama())[0]


def with_lightning():
    trainer = lit.fitted(3)
    return trainer, trainer.strategy.deepspeed_engine


@pytest.mark.parametrize("start", [with_lightning, with_accelerator, with_trainer])
@pytest.mark.parametrize("call", ["destroy", "release"])
def test_after_a_framework(ranks, start, call):
    deepspeed_clean.patch()
    owner, engine = start()
    references = weakref.ref(engine), weakref.ref(engine.module)

    engine.destroy(full=True) if call == "destroy" else deepspeed_clean.release(owner)

    del engine
    gc.collect()
    assert call == "destroy" or references[0]() is None, deepspeed_clean.find_holders(references[0])
    del owner
    gc.collect()
    assert references[1]() is None, deepspeed_clean.find_holders(references[1])
