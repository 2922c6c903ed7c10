"""TRL's trainers, which make engines of their own for reference and reward models."""

import copy
import warnings

import peft
import pytest
import transformers
from deepspeed import DeepSpeedEngine
from packaging.version import Version

import deepspeed_clean
from deepspeed_clean import DeepSpeedCleanWarning, NoWeightsError

from rig import hugging_face as hf
from rig.leaks import mib_per_run
from rig.setups import two_ranks, zero2_and_zero3
from rig.training import assert_weights, weights

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
preferences = pytest.importorskip("rig.preferences")


@zero2_and_zero3
@pytest.mark.sample(1)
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


@pytest.mark.skipif(Version(trl.__version__) < Version("1"), reason="TRL precomputes without an engine")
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


@pytest.mark.skipif(not hasattr(trl, "GRPOConfig"), reason="this release of TRL has no GRPO")
def test_reward_models_are_released(ranks):
    args = hf.arguments(
        hf.config_without_optimizer(3), trl.GRPOConfig, num_generations=2, max_completion_length=2, max_steps=1
    )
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


@two_ranks
def test_the_policy_can_be_kept_and_the_reference_dropped(ranks):
    trainer = preferences.dpo(3)
    trainer.train()
    trained = weights(trainer.model)

    deepspeed_clean.release(trainer, weights={trainer.model: "cpu", trainer.ref_model: "discard"})

    assert_weights(trainer.model, trained)
    assert not any(param.numel() for param in trainer.ref_model.parameters())


def test_releasing_only_the_policy_says_what_stays(ranks):
    trainer = preferences.dpo(3)
    trainer.train()
    assert "process-wide state stays" in str(deepspeed_clean.release(trainer.model))
    deepspeed_clean.release(trainer.ref_model)
    assert hf.process_state() == set()


def after_sft(folder, stage, lora=False, **options):
    """A model in memory, which has been trained since it was loaded from the folder."""
    hf.llama().save_pretrained(folder)
    args = hf.arguments(hf.config(stage), trl.SFTConfig, dataset_text_field="text", gradient_checkpointing=False)
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["q_proj"]) if lora else None
    texts = preferences.pairs().select_columns("prompt").rename_column("prompt", "text")
    trainer = trl.SFTTrainer(
        hf.load(folder), args=args, train_dataset=texts, processing_class=hf.tokenizer(), peft_config=adapter
    )
    trainer.train()
    return trainer.model, deepspeed_clean.release(trainer, **options)


@zero2_and_zero3
def test_after_sft_a_reference_from_the_old_checkpoint_gets_a_warning(ranks, stage, tmp_path):
    deepspeed_clean.patch()
    model, report = after_sft(tmp_path, stage)
    assert "ref_model=copy.deepcopy(model)" in str(report)
    for reference, is_stale in [(copy.deepcopy(model), False), (hf.load(tmp_path), True), (None, None)]:
        if reference is None and stage == 3 and Version(trl.__version__) < Version("0.29"):
            continue  # TRL refuses.
        policy = copy.deepcopy(model)
        trainer = preferences.dpo(stage, lambda: reference, model=lambda: policy)  # noqa: B023
        theirs, ours = weights(trainer.ref_model.module), weights(model)
        differs = not all(theirs[name].bfloat16().equal(ours[name]) for name in ours)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer.train()
        assert is_stale in (differs, None)
        assert any("has been trained since" in str(each.message) for each in caught) == differs
        deepspeed_clean.release(trainer)


copies_the_adapter = pytest.mark.skipif(Version(trl.__version__) < Version("0.29"), reason="TRL adds no adapter")


@copies_the_adapter
def test_the_reference_adapter_that_trl_leaves_is_named_with_its_remedy(ranks, tmp_path):
    model, _ = after_sft(tmp_path, 2, lora=True)
    for _ in range(2):
        trainer = preferences.dpo(2, lambda: None, model=lambda: model)
        trainer.train()
        with pytest.warns(DeepSpeedCleanWarning, match=r"model.delete_adapter\('ref'\)"):
            deepspeed_clean.release(trainer)
        model.delete_adapter("ref")


@copies_the_adapter
def test_a_sharded_model_is_refused_by_name_and_serves_once_it_is_whole(ranks, tmp_path):
    model, _ = after_sft(tmp_path, 3, lora=True, weights="sharded")
    with pytest.raises(NoWeightsError, match=r"copies this model's adapter.*release\(model\)"):
        preferences.dpo(3, lambda: None, model=lambda: model)
    assert list(model.peft_config) == ["default"]

    deepspeed_clean.release(model)

    assert "add_adapter" not in vars(model)
    trainer = preferences.dpo(3, lambda: None, model=lambda: model, gradient_checkpointing=False)
    assert trainer.train().global_step == 2
