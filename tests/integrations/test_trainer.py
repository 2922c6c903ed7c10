"""`release(trainer)` for transformers' Trainer."""

import gc
import os
import weakref

import pytest
import torch
import transformers
from deepspeed import DeepSpeedEngine

import deepspeed_clean
from deepspeed_clean import DestroyedError, NoWeightsError, RankError

from rig import hugging_face as hf
from rig import measure
from rig.hugging_face import load as reloaded
from rig.leaks import assert_leaks_until_patched, mib_per_run
from rig.setups import one_and_two_ranks, two_ranks, zero2_and_zero3
from rig.training import assert_weights, masters, weights


@zero2_and_zero3
@pytest.mark.sample(1)
def test_a_trainer_per_run_leaves_only_its_weights(ranks, stage):
    def run(release=True):
        trainer = hf.trained(stage, **hf.CHECKPOINTING)
        handles = trainer, trainer.model_wrapped, trainer.optimizer, trainer.lr_scheduler
        if release:
            deepspeed_clean.release(trainer)
        return handles, [trainer.model]

    assert mib_per_run(run) < 1
    assert mib_per_run(lambda: run(release=False), runs=1) > 10


@zero2_and_zero3
@pytest.mark.sample(1)
def test_with_only_the_patch_a_dropped_trainer_frees_its_engine(ranks, stage):
    assert_leaks_until_patched(lambda: hf.trained(stage, **hf.CHECKPOINTING))


@zero2_and_zero3
@one_and_two_ranks
def test_a_released_trainer_has_and_saves_the_trained_weights(ranks, stage, tmp_path):
    trainer = hf.trained(stage)
    trained, engine = weights(trainer.model), weakref.ref(trainer.model_wrapped)

    report = deepspeed_clean.release(trainer)

    assert (report.stage, report.survivors) == (stage, ())
    assert trainer.model_wrapped is trainer.model
    assert_weights(trainer.model, trained)
    gc.collect()
    assert engine() is None
    trainer.save_model(tmp_path)
    torch.distributed.barrier()
    assert_weights(reloaded(tmp_path), trained)


@zero2_and_zero3
def test_what_follows_a_release_is_not_touched_by_deepspeed(ranks, stage, tmp_path):
    hf.llama().save_pretrained(tmp_path)
    trainer = hf.trained(stage)
    assert hf.process_state() >= {"variable", "plugin", "type"}
    assert hf.is_whole(reloaded(tmp_path)) == (stage == 2)

    deepspeed_clean.release(trainer)

    assert hf.process_state() == set()
    assert hf.is_whole(reloaded(tmp_path))
    assert not hf.trained(None).is_deepspeed_enabled


@zero2_and_zero3
def test_a_new_accelerator_or_trainer_can_have_another_stage(ranks, stage):
    first, other = hf.trained(stage), 5 - stage
    deepspeed_clean.release(first)

    accelerator = hf.accelerator(other)
    assert hf.prepared(accelerator, first.model)[0].zero_optimization_stage() == other
    deepspeed_clean.release(accelerator)

    assert hf.trained(stage, model=lambda: first.model).deepspeed.zero_optimization_stage() == stage


@zero2_and_zero3
def test_a_released_trainer_evaluates_without_deepspeed(ranks, stage):
    trainer = hf.trained(stage)
    loss = trainer.evaluate()["eval_loss"]
    deepspeed_clean.release(trainer)

    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss, rel=0.01)
    assert hf.is_whole(trainer.model)
    assert hf.process_state() == set()


@zero2_and_zero3
@pytest.mark.parametrize("how", ["release", "patch"])
@pytest.mark.sample(1)
def test_training_again_is_like_a_new_trainer_on_the_same_weights(ranks, stage, how):
    fresh = hf.trained(stage)
    deepspeed_clean.release(fresh)
    fresh = hf.trained(stage, model=lambda: fresh.model, learning_rate=0.01)
    deepspeed_clean.release(fresh)

    trainer = hf.trained(stage)
    deepspeed_clean.release(trainer) if how == "release" else deepspeed_clean.patch()
    trainer.args.learning_rate = 0.01
    trainer.train()

    assert trainer.deepspeed.zero_optimization_stage() == stage
    deepspeed_clean.release(trainer)
    assert_weights(trainer.model, weights(fresh.model))
    assert hf.process_state() == set()


def test_with_the_patch_a_trainer_can_evaluate_and_then_train(ranks):
    deepspeed_clean.patch()
    direct = hf.trained(3)
    deepspeed_clean.release(direct)
    trainer = hf.trainer(3)

    trainer.evaluate()
    trainer.train()

    assert_weights(direct.model, weights(trainer.model))


def test_saving_after_free_memory_still_works(ranks, tmp_path):
    deepspeed_clean.patch()
    trainer = hf.trained(3)
    trained = weights(trainer.model)

    trainer.accelerator.free_memory()
    trainer.save_model(tmp_path)

    deepspeed_clean.release(trainer)
    assert_weights(reloaded(tmp_path), trained)
    assert_weights(trainer.model, trained)


def test_a_trainer_that_never_trained_gets_its_model_whole(ranks):
    trainer = hf.trainer(3)
    assert not hf.is_whole(trainer.model)
    deepspeed_clean.release(trainer)
    assert hf.is_whole(trainer.model)
    assert hf.process_state() == set()


def test_a_plain_trainer_is_left_as_it_is(ranks):
    trainer = hf.trained(None)
    optimizer, trained = trainer.optimizer, weights(trainer.model)
    deepspeed_clean.release(trainer)
    assert trainer.optimizer is optimizer
    assert_weights(trainer.model, trained)
    assert trainer.train().global_step == 2


def test_the_options_reach_the_model(ranks, tmp_path):
    trainer = hf.trained(3)
    precise = masters(trainer.model)

    deepspeed_clean.release(trainer, weights="sharded", master=True)
    with pytest.raises(NoWeightsError):
        trainer.save_model(tmp_path)

    deepspeed_clean.release(trainer)
    assert_weights(trainer.model, precise)


def test_a_trainer_whose_engine_was_destroyed_says_so_until_it_is_released(ranks, tmp_path):
    trainer = hf.trained(3)
    trained = weights(trainer.model)
    deepspeed_clean.patch()
    trainer.deepspeed.destroy(full=True)
    with pytest.raises(DestroyedError):
        trainer.save_model(tmp_path)

    deepspeed_clean.release(trainer)
    trainer.save_model(tmp_path)
    assert_weights(reloaded(tmp_path), trained)


def test_the_process_wide_state_goes_with_the_last_trainer(ranks, tmp_path):
    first, second = hf.trained(3), hf.trained(3)
    trained = weights(second.model)

    assert "other Trainer" in str(deepspeed_clean.release(first))
    assert hf.process_state() >= {"zero.Init", "plugin"}
    second.save_model(tmp_path)

    deepspeed_clean.release(second)
    assert hf.process_state() == set()
    assert_weights(reloaded(tmp_path), trained)


def test_the_next_runs_arguments_keep_their_effect(ranks, tmp_path):
    old = hf.trained(2)
    trained, args = weights(old.model), hf.arguments(hf.config(3))

    deepspeed_clean.release(old)
    old.save_model(tmp_path)

    model = reloaded(tmp_path)
    assert not hf.is_whole(model)
    assert_weights(old.model, weights(model))
    assert_weights(old.model, trained)
    new = transformers.Trainer(model, args, train_dataset=hf.rows())
    new.train()
    assert new.deepspeed.zero_optimization_stage() == 3


def test_deepspeed_that_the_environment_asks_for_stays_on(ranks):
    os.environ.update(ACCELERATE_USE_DEEPSPEED="true", ACCELERATE_DEEPSPEED_ZERO_STAGE="1")
    for _ in range(2):
        trainer = hf.trainer(None)
        for _ in range(2):
            trainer.train()
            assert trainer.deepspeed.zero_optimization_stage() == 1
            deepspeed_clean.release(trainer)


@two_ranks
def test_a_refusal_leaves_the_trainer_working(ranks, tmp_path):
    trainer = hf.trained(3)
    with pytest.raises(RankError):
        deepspeed_clean.release(trainer, weights=("cpu", "device")[torch.distributed.get_rank()])
    assert isinstance(trainer.model_wrapped, DeepSpeedEngine)
    assert trainer.evaluate()["eval_loss"] > 0


@pytest.mark.parametrize("kept", [True, False], ids=["kept", "dropped"])
def test_a_scope_releases_the_trainer_too(ranks, kept, tmp_path):
    with deepspeed_clean.scope():
        trainer = hf.trained(3)
        trained = weights(trainer.model)
        trainer = trainer if kept else None

    assert hf.process_state() == set()
    if kept:
        trainer.save_model(tmp_path)
        assert_weights(reloaded(tmp_path), trained)


@zero2_and_zero3
def test_the_traceback_of_a_failed_run_keeps_nothing(ranks, stage):
    class Failing(transformers.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            scores = model(**inputs).logits.repeat(256, 1, 1)
            raise MemoryError(f"no room for {len(scores)} rows")

    deepspeed_clean.release(hf.trained(stage))
    start, trainer = measure.settled(), hf.trainer(stage, kind=Failing)
    try:
        trainer.train()
    except MemoryError:
        deepspeed_clean.release(trainer)
        left = measure.settled() - start - measure.size_of(trainer.model.parameters())
    assert left < 2 * measure.MIB


def test_a_scope_does_not_mask_the_error_of_a_trainers_constructor(ranks):
    with pytest.raises(RuntimeError, match="requires either"), deepspeed_clean.scope():
        hf.trained(2)
        hf.trainer(2, model=lambda: None)


@zero2_and_zero3
@pytest.mark.parametrize("how", ["release", "patch"])
def test_the_same_trainer_can_resume_from_its_checkpoint(ranks, stage, how):
    trainer = hf.trained(stage, max_steps=3, save_strategy="steps", save_steps=2)
    finished = weights(trainer.model)
    deepspeed_clean.release(trainer) if how == "release" else deepspeed_clean.patch()

    trainer.train(resume_from_checkpoint=f"{trainer.args.output_dir}/checkpoint-2")

    deepspeed_clean.release(trainer)
    assert_weights(trainer.model, finished)


@two_ranks
def test_rank_0_alone_can_keep_and_save_the_weights(ranks, tmp_path):
    trainer = hf.trained(3)
    trained = weights(trainer.model)
    deepspeed_clean.release(trainer, weights="rank0")
    trainer.save_model(tmp_path)
    torch.distributed.barrier()
    assert_weights(reloaded(tmp_path), trained)


def test_unpatch_restores_the_trainer(ranks):
    original = transformers.Trainer.train
    deepspeed_clean.patch()
    assert transformers.Trainer.train is not original
    deepspeed_clean.unpatch()
    assert transformers.Trainer.train is original


def test_a_trainer_that_was_given_another_model_releases_the_old_one_too(ranks):
    trainer = hf.trained(3)
    old, trained = trainer.model, weights(trainer.model)
    trainer.model = hf.llama(seed=1)

    deepspeed_clean.release(trainer)
    trainer.train()

    assert trainer.deepspeed.module is trainer.model
    assert_weights(old, trained)
