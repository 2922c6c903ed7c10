"""Trainers and their arguments in ordinary scripts that train more than once."""

import copy
import gc
import pickle
import warnings

import pytest
import transformers
from deepspeed import DeepSpeedEngine

import deepspeed_clean
from deepspeed_clean import DeepSpeedCleanWarning

from rig import hugging_face as hf
from rig import measure
from rig.setups import two_ranks, zero2_and_zero3
from rig.training import assert_weights, weights

SCHEDULE = {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto", "warmup_max_lr": "auto"}}


@pytest.mark.parametrize("trained_before", [False, True])
def test_the_model_can_be_deleted_before_each_run(ranks, trained_before):
    deepspeed_clean.patch()
    trainer = hf.trainer(2, model_init=lambda: hf.llama())
    if trained_before:
        trainer.train()
    for _ in range(2):
        del trainer.model
        assert trainer.train().global_step == 2


@zero2_and_zero3
@pytest.mark.parametrize("how", ["release", "patch"])
@pytest.mark.filterwarnings("ignore::deepspeed_clean.DeepSpeedCleanWarning")
@pytest.mark.sample(1)
def test_shared_arguments_train_like_new_ones(ranks, stage, how, tmp_path):
    """The folds differ in length, so each needs its own value for what was "auto"."""

    def arguments():
        return hf.arguments(hf.config(stage, scheduler=SCHEDULE), max_steps=-1, num_train_epochs=1)

    def fold(args, rows):
        trainer = transformers.Trainer(hf.load(tmp_path), args, train_dataset=hf.rows(rows))
        trainer.train()
        assert trainer.deepspeed.zero_optimization_stage() == stage
        return trainer

    hf.llama().save_pretrained(tmp_path)
    fresh = fold(arguments(), 8)
    deepspeed_clean.release(fresh)
    shared = arguments()
    deepspeed_clean.release(fold(shared, 4)) if how == "release" else (deepspeed_clean.patch(), fold(shared, 4))

    assert_weights(fresh.model, weights(fold(shared, 8).model))


def test_two_trainers_can_be_built_on_one_set_of_arguments_before_either_trains(ranks):
    deepspeed_clean.patch()
    shared = hf.arguments(hf.config(2))
    first, second = (transformers.Trainer(hf.llama(), shared, train_dataset=hf.rows(1) * 8) for _ in range(2))
    first.train(), second.train()
    deepspeed_clean.release([first, second])
    assert_weights(first.model, weights(second.model))
    assert hf.process_state() == set()


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.sample(1)
def test_a_fold_that_loads_unsharded_gets_a_warning_and_the_remedies_get_none(ranks, patched, tmp_path):
    def fold(args, **model):
        trainer = transformers.Trainer(args=args, train_dataset=hf.rows(), **model)
        was_whole = hf.is_whole(trainer.model)
        trainer.train()
        deepspeed_clean.release(trainer)
        return trainer.model, was_whole

    if patched:
        deepspeed_clean.patch()
    hf.llama().save_pretrained(tmp_path)
    warnings.simplefilter("error", DeepSpeedCleanWarning)
    shared = hf.arguments(hf.config(3))
    assert not fold(shared, model=hf.load(tmp_path))[1]

    with pytest.warns(DeepSpeedCleanWarning, match="loaded whole on every rank"):
        model, was_whole = fold(shared, model=hf.load(tmp_path))
    assert was_whole

    fold(shared, model=model)
    assert not fold(shared, model_init=lambda: hf.load(tmp_path))[1]
    assert not fold(hf.arguments(hf.config(3)), model=hf.load(tmp_path))[1]


def test_saved_arguments_do_not_need_this_package(ranks):
    trainer = hf.trained(3)
    deepspeed_clean.release(trainer)
    saved = pickle.dumps(trainer.args)
    assert b"deepspeed_clean" not in saved
    for args in (pickle.loads(saved), copy.deepcopy(trainer.args)):
        assert args.hf_deepspeed_config.is_zero3() and args.deepspeed_plugin.hf_ds_config is args.hf_deepspeed_config


def test_a_search_for_the_batch_size_frees_each_failed_engine(ranks):
    levels = []

    class Failing(transformers.Trainer):
        def get_train_dataloader(self):  # At the start of each attempt.
            levels.append(measure.settled() / measure.MIB)
            return super().get_train_dataloader()

        def training_step(self, *args, **kwargs):
            loss = super().training_step(*args, **kwargs)
            if len(levels) < 3:
                raise RuntimeError("CUDA out of memory.")
            return loss

    def left_by_failed_attempts():
        levels.clear()
        config = hf.config_without_optimizer(2)
        args = hf.arguments(config, auto_find_batch_size=True, per_device_train_batch_size=8, max_steps=1)
        trainer = Failing(hf.llama(), args, train_dataset=hf.rows())
        trainer.train()
        trained = weights(trainer.model)
        deepspeed_clean.release(trainer)
        assert_weights(trainer.model, trained)
        return max(levels[1:]) - levels[0], trained

    left, stock = left_by_failed_attempts()
    assert left > 10
    deepspeed_clean.patch()
    left, patched = left_by_failed_attempts()
    assert left < 1
    assert all(weight.equal(stock[name]) for name, weight in patched.items())


@zero2_and_zero3
@pytest.mark.parametrize("given", ["model", "engine", "nothing"])
@pytest.mark.sample(1)
def test_whatever_is_released_the_trainer_and_the_process_follow(ranks, stage, given, tmp_path):
    trainer = hf.trained(stage)
    trained = weights(trainer.model)

    deepspeed_clean.release(*{"model": [trainer.model], "engine": [trainer.deepspeed], "nothing": []}[given])

    assert hf.process_state() == set()
    trainer.save_model(tmp_path)
    assert_weights(hf.load(tmp_path), trained)
    assert trainer.train().global_step == 2
    assert isinstance(trainer.model_wrapped, DeepSpeedEngine)


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("given", ["model", "nothing"])
def test_the_state_of_a_trainer_that_was_dropped_goes_too(ranks, given, patched):
    if patched:
        deepspeed_clean.patch()
    model = hf.trained(3).model
    gc.collect()
    deepspeed_clean.release(*[model] * (given == "model"))
    assert hf.process_state() == set()
    assert hf.is_whole(model)


def test_a_full_destroy_says_that_the_frameworks_state_stays(ranks):
    deepspeed_clean.patch()
    trainer = hf.trained(3)
    assert "keeps its process-wide state" in str(trainer.deepspeed.destroy(full=True))
    assert hf.process_state()
    deepspeed_clean.release(trainer.model)
    assert hf.process_state() == set()


@two_ranks
def test_releasing_everything_covers_trainers_in_every_state(ranks):
    done = hf.trained(3)
    deepspeed_clean.release(done)
    trained, running, never_started = weights(done.model), hf.trained(3), hf.trainer(3)
    initial = weights(never_started.model)

    deepspeed_clean.release(weights="discard")

    assert hf.process_state() == set()
    assert_weights(done.model, trained)
    assert not running.model.lm_head.weight.numel()
    deepspeed_clean.release(never_started)
    assert_weights(never_started.model, initial)
