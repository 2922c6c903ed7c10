"""What a destroyed engine and its optimizers do."""

import copy
import gc
import weakref

import deepspeed
import pytest
import torch

import deepspeed_clean
from deepspeed_clean import DestroyedError

from rig.setups import one_and_two_ranks, over
from rig.training import Setup, assert_weights, batch, weights

WITH_CLIENT = [Setup(0, "fp32", optimizer="client"), *(Setup(stage, optimizer="client") for stage in range(4))]


@over(*WITH_CLIENT)
def test_every_use_says_that_it_was_destroyed(ranks, setup):
    deepspeed_clean.patch()
    run = setup.trained()
    bound_step, unfinished = run.engine.step, run.engine(batch())

    run.engine.destroy(full=True)

    uses = [
        lambda: run.engine(batch()),
        lambda: run.engine.backward(run.loss),
        lambda: run.engine.save_checkpoint("nowhere"),
        lambda: run.engine.state_dict(),
        lambda: run.engine.global_steps,
        lambda: setattr(run.engine, "global_steps", 0),
        lambda: copy.deepcopy(run.engine),
        lambda: run.optimizer.step(),
        lambda: run.optimizer.state_dict(),
        lambda: run.client.step(),
        lambda: run.scheduler.step(),
        lambda: deepspeed.initialize(model=run.model, optimizer=run.client, config=setup.config()),
        bound_step,
    ]
    for use in uses:
        with pytest.raises(DestroyedError, match="was destroyed"):
            use()
    assert unfinished.isfinite()
    assert repr(run.engine) == "<destroyed DeepSpeedEngine>"
    assert isinstance(run.engine, deepspeed.DeepSpeedEngine)
    assert isinstance(run.client, torch.optim.AdamW)
    assert not hasattr(run.engine, "data")


@one_and_two_ranks
@over(Setup(2), Setup(3))
def test_a_second_destroy_is_harmless_even_to_a_successor(ranks, setup):
    deepspeed_clean.patch()
    losses = []
    for again in (False, True):
        old = setup.trained()
        old.engine.destroy(full=True)
        new = setup.trained(old.model)
        if again:
            report = old.engine.destroy(full=True, weights="discard")
            assert report.freed_bytes == 0
            assert "destroyed already" in str(report)
            assert old.engine.destroy() is None
            assert old.optimizer.destroy() is None
            assert deepspeed_clean.release(old.engine).freed_bytes == 0
        losses.append(new.train())
    assert losses[0] == losses[1]


@over(Setup(0, optimizer="client"), Setup(3, optimizer="client"))
def test_the_engine_keeps_its_model_and_no_other_handle_keeps_the_engine(ranks, setup):
    run = setup.trained()
    trained, kept, model = weights(run.model), {"engine": run.engine}, weakref.ref(run.model)
    point = deepspeed_clean.snapshot(run.engine)
    deepspeed_clean.release(run.engine)
    run.model = run.engine = None
    gc.collect()

    assert_weights(kept["engine"].module, trained)
    (holder,) = deepspeed_clean.find_holders(model).holders
    assert "kept" in holder.path and "engine" in holder.path
    kept.clear()
    gc.collect()
    assert model() is None and "ended" in repr(point) and run.loss.isfinite()
