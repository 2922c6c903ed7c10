"""TRL's trainers, which make engines of their own for reference and reward models."""

import peft
import pytest
import transformers
from deepspeed import DeepSpeedEngine

import deepspeed_clean

from rig import hugging_face as hf
from rig.leaks import mib_per_run
from rig.setups import two_ranks, zero2_and_zero3
from rig.training import assert_weights, weights

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
preferences = pytest.importorskip("rig.preferences")


@zero2_and_zero3
def test_dpo_leaves_only_its_two_models(ranks, stage):
    def run(release=True):
        trainer = preferences.dpo(stage)
        trainer.train()
        handles, models = (trainer, trainer.deepspeed, trainer.ref_model), [trainer.model, trainer.ref_model.module]
        deepspeed_clean.release(trainer) if release else trainer.accelerator.free_memory()
        return handles, models

    assert mib_per_run(run) < 1
    assert mib_per_run(lambda: run(release=False), runs=1) > 10


@two_ranks
def test_the_reference_model_comes_back_plain_and_serves_again(ranks):
    trainer = preferences.dpo(3, sync_ref_model=True, ref_model_sync_steps=1)
    trainer.train()
    reference, expected = trainer.ref_model.module, weights(trainer.ref_model.module)

    deepspeed_clean.release(trainer, master=True)

    assert trainer.ref_model is reference
    assert_weights(reference, expected)
    assert trainer.train().global_step == 2
    assert isinstance(trainer.ref_model, DeepSpeedEngine)
    assert not reference.training


def test_a_reference_model_that_another_trainer_uses_is_left_to_it(ranks):
    reference = hf.llama(seed=1)
    first, second = preferences.dpo(2, lambda: reference), preferences.dpo(2, lambda: reference)
    deepspeed_clean.release(first, weights="discard")
    assert second.train().training_loss > 0
    deepspeed_clean.release(second)
    assert hf.is_whole(reference)


@zero2_and_zero3
def test_the_engine_that_precomputes_goes_on_working_under_the_patch(ranks, stage):
    deepspeed_clean.patch()
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["q_proj"])
    trainer = preferences.dpo(stage, lambda: None, lora, precompute_ref_log_probs=True)
    trainer.train()
    assert trainer.evaluate(preferences.pairs())["eval_loss"] > 0
    trained = weights(trainer.model)

    deepspeed_clean.release(trainer)

    assert_weights(trainer.model, trained)


def test_reward_models_are_released(ranks):
    args = hf.arguments(hf.config(3), trl.GRPOConfig, num_generations=2, max_completion_length=2, max_steps=1)
    reward = hf.llama(kind=transformers.LlamaForSequenceClassification, num_labels=1)
    trainer = trl.GRPOTrainer(
        hf.llama(),
        [reward],
        args,
        train_dataset=preferences.pairs().select_columns("prompt"),
        processing_class=hf.tokenizer(),
        reward_processing_classes=[hf.tokenizer()],
    )
    trainer.train()
    expected = weights(trainer.model), weights(reward)

    deepspeed_clean.release(trainer)

    assert trainer.reward_funcs == [reward]
    assert_weights(trainer.model, expected[0])
    assert_weights(reward, expected[1])
