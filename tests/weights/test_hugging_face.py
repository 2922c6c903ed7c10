"""Folders that transformers and PEFT load, folders that they saved, and adapters merged on the way out."""

import copy
import inspect
import json
import warnings

import peft
import pytest
import torch
import transformers
from deepspeed.runtime.zero import parameter_offload
from packaging.version import Version

import deepspeed_clean
from deepspeed_clean import OptionError, iter_weights, load_weights, save_weights

from rig import hugging_face as hf
from rig import training
from rig.moving import assert_equal, in_small_pieces, streamed
from rig.ranks import from_all
from rig.setups import two_ranks
from rig.training import Setup, device

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def small_llama(**settings):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=101, **SIZES, **settings))


def tokens():
    return torch.arange(12, device=device())[None]


def trained(model, setup=Setup(3, "fp32"), steps=2):  # noqa: B008
    engine = setup.start(model).engine
    for _ in range(steps):
        engine.backward(engine(tokens(), labels=tokens()).loss)
        training.step(engine)
    return engine


@torch.no_grad()
def logits(model):
    model.eval()
    return model(tokens()).logits


def assert_same_logits(loaded, engine, atol=1e-4):
    torch.testing.assert_close(logits(loaded.to(device())), logits(engine), atol=atol, rtol=0)


LORAS = {
    "plain": {"target_modules": "all-linear", "bias": "all"},
    "rsLoRA": {"use_rslora": True, "rank_pattern": {"v_proj": 2}},
    "DoRA": {"use_dora": True},
    "embedding": {"target_modules": ["embed_tokens", "q_proj"]},
    "saved modules": {"modules_to_save": ["lm_head", "input_layernorm"]},
}


@two_ranks
@pytest.mark.parametrize("kind", LORAS)
@pytest.mark.sample(2)
def test_an_adapter_is_saved_merged_and_loaded(ranks, tmp_path, kind):
    if kind == "saved modules" and 'hasattr(module, "post_bwd_fn")' in inspect.getsource(parameter_offload):
        pytest.skip("this DeepSpeed mistakes a saved module's hooks for those of PEFT's wrapper, and cannot train it")
    base = small_llama(tie_word_embeddings=True, attention_bias=True)
    engine = trained(
        peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=4, task_type="CAUSAL_LM", **LORAS[kind]))
    )
    before = training.weights(engine.module)

    save_weights(engine, tmp_path / "merged", merge_adapters=True)
    save_weights(engine, tmp_path / "adapter")

    assert_equal(training.weights(engine.module), before)
    assert not torch.allclose(logits(base.to(device())), logits(engine), atol=0.01)
    assert_same_logits(hf.load(tmp_path / "merged"), engine)
    assert_same_logits(peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "adapter"), engine)
    merged = iter_weights(engine, merge_adapters=True)
    untied = kind in ("embedding", "saved modules")
    assert merged.names == [name for name in base.state_dict() if untied or name != "lm_head.weight"]
    assert [(t.shape, t.dtype) for _, t in merged] == list(zip(merged.shapes, merged.dtypes, strict=True))

    engine.train()
    engine.backward(engine(tokens(), labels=tokens()).loss)
    training.step(engine)
    load_weights(engine, tmp_path / "adapter")
    assert_equal(training.weights(engine.module), before)
    with pytest.raises((OptionError, deepspeed_clean.RankError), match="has a PEFT adapter"):
        save_weights(engine, tmp_path / "adapter", merge_adapters=True)


def test_merging_is_pefts_own_bit_for_bit_and_follows_the_adapters_state(ranks):
    model = peft.get_peft_model(small_llama().bfloat16(), peft.LoraConfig(init_lora_weights=False))
    model.add_adapter("other", peft.LoraConfig(init_lora_weights=False))
    engine = trained(model, Setup(2))
    found = streamed(engine, merge_adapters=True)
    with model.disable_adapter():
        assert_equal(streamed(engine, merge_adapters=True), dict(small_llama().bfloat16().state_dict()))
    deepspeed_clean.release(engine)
    model.merge_adapter()
    assert_equal(streamed(model, merge_adapters=True), found)
    assert_equal(dict(model.merge_and_unload().state_dict()), found)


@two_ranks
@pytest.mark.parametrize("use_dora", [False, True])
def test_lora_on_convolutions_is_merged(ranks, use_dora):
    torch.manual_seed(0)
    base = torch.nn.Sequential(torch.nn.Conv2d(3, 5, 3), torch.nn.Conv2d(5, 7, 1))
    lora = peft.LoraConfig(target_modules=["0", "1"], init_lora_weights=False, use_dora=use_dora)
    engine = Setup(3, "fp32").start(model := peft.get_peft_model(base, lora)).engine
    found = streamed(engine, merge_adapters=True)
    deepspeed_clean.release(engine, weights="device")  # A GPU rounds differently.
    assert_equal(found, dict(model.merge_and_unload().state_dict()))


def test_adapters_that_cannot_be_merged_are_refused_by_name(ranks, tmp_path):
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    for config, name in ((peft.IA3Config(), "IA3"), (prompt, "PROMPT_TUNING")):
        model = peft.get_peft_model(small_llama(), config)
        with pytest.raises(OptionError, match=name):
            iter_weights(model, merge_adapters=True)
    with pytest.raises(OptionError, match="PROMPT_TUNING"):
        save_weights(model, tmp_path)


@pytest.mark.parametrize(("ranks", "bits", "stage"), [(1, 8, 2), (2, 4, 3)])
def test_a_quantized_base_is_merged_in_16_bits(ranks, tmp_path, bits, stage):
    pytest.importorskip("bitsandbytes")
    folder = tmp_path / "base"
    save_weights(hf.llama(), folder, dtype=torch.bfloat16)
    four = {"bnb_4bit_quant_storage": torch.bfloat16, "bnb_4bit_use_double_quant": True}
    config = transformers.BitsAndBytesConfig(
        **{f"load_in_{bits}bit": True}, bnb_4bit_compute_dtype=torch.bfloat16, **four
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, dtype=torch.bfloat16)
    engine = trained(peft.get_peft_model(base, peft.LoraConfig()).train(), Setup(stage))
    live = engine(tokens()).logits.float()

    save_weights(engine, tmp_path / "merged", merge_adapters=True)

    assert "quantization_config" not in json.loads((tmp_path / "merged/config.json").read_text())
    merged, unmerged = (logits(hf.load(each).to(device())) for each in (tmp_path / "merged", folder))
    assert (merged - live).abs().mean() < (unmerged - live).abs().mean() / 10


@pytest.mark.parametrize("kind", ["Llama", "Mixtral", "Bert", "T5"])
def test_folders_go_both_ways_between_an_engine_and_transformers(ranks, tmp_path, kind):
    in_small_pieces()
    head = {"Bert": "ForMaskedLM", "T5": "ForConditionalGeneration"}.get(kind, "ForCausalLM")
    sizes = {"d_model": 32, "d_ff": 32, "num_layers": 1} if kind == "T5" else SIZES | {"num_key_value_heads": 2}
    config, model_class = getattr(transformers, f"{kind}Config"), getattr(transformers, kind + head)
    saved = model_class(config(vocab_size=101, **sizes)).bfloat16()
    saved.save_pretrained(tmp_path / "theirs", max_shard_size=30_000)
    engine = Setup(3).start(model_class(config(vocab_size=101, **sizes))).engine

    load_weights(engine, tmp_path / "theirs")
    save_weights(engine, tmp_path / "ours")

    loaded = hf.load(tmp_path / "ours", model_class)
    assert loaded.dtype == torch.bfloat16
    assert_equal(dict(loaded.state_dict()), dict(saved.state_dict()))


@two_ranks
def test_a_trainer_takes_the_weights_of_its_checkpoint(ranks, tmp_path):
    deepspeed_clean.patch()
    warnings.simplefilter("error", deepspeed_clean.DeepSpeedCleanWarning)
    trainer = hf.trainer(3, output_dir=tmp_path, save_strategy="steps", save_steps=1)
    at_first_step = {}

    class Keep(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            at_first_step.update(at_first_step or streamed(trainer))

    trainer.add_callback(Keep())
    trainer.train()
    from_all()
    assert not streamed(trainer)["lm_head.weight"].equal(at_first_step["lm_head.weight"])
    load_weights(trainer, tmp_path / "checkpoint-1", reset_optimizer=True)
    assert_equal(training.weights(trainer.model), at_first_step)


@two_ranks
def test_a_pretrained_model_with_lora_is_saved_merged(ranks, tmp_path):
    try:
        base = hf.load("distilbert/distilgpt2", dtype=torch.float32)
    except OSError:
        pytest.skip("needs the Hugging Face Hub")
    untrained = logits(base.to(device()))
    engine = trained(peft.get_peft_model(base.train(), peft.LoraConfig(fan_in_fan_out=True)))
    save_weights(engine, tmp_path, merge_adapters=True)
    assert (logits(engine) - untrained).abs().max() > 0.1
    assert_same_logits(hf.load(tmp_path), engine, atol=1e-3)


def test_several_adapters_and_one_that_transformers_added(ranks, tmp_path):
    lora = peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM")
    added, wrapped = small_llama(), peft.get_peft_model(small_llama(), lora)
    added.add_adapter(copy.deepcopy(lora))
    wrapped.add_adapter("second", copy.deepcopy(lora))
    wrapped.set_adapter("second")
    for model, saved in ((added, tmp_path / "added"), (wrapped, tmp_path / "wrapped/second")):
        engine, folder = trained(model), tmp_path / saved.relative_to(tmp_path).parts[0]
        save_weights(engine, folder)
        save_weights(engine, tmp_path / "merged", merge_adapters=True)
        assert_same_logits(peft.PeftModel.from_pretrained(small_llama(), saved), engine)
        assert_same_logits(hf.load(tmp_path / "merged"), engine)
        before = streamed(engine)
        load_weights(
            engine, {name: tensor + 1 for name, tensor in before.items() if ".default." not in name}, strict=False
        )
        load_weights(engine, folder)
        load_weights(engine, small_llama().state_dict(), strict=False)
        assert_equal(streamed(engine), before)
    assert (tmp_path / "wrapped/adapter_model.safetensors").exists()


def test_an_accelerator_stands_for_its_model(ranks):
    accelerator, model = hf.accelerator(3), hf.llama()
    with pytest.raises(OptionError, match="has 0 models"):
        iter_weights(accelerator)
    hf.prepared(accelerator, model)
    weights = {name: tensor / 2 for name, tensor in iter_weights(accelerator, device="cpu")}
    load_weights(accelerator, weights, reset_optimizer=True)
    assert_equal(training.weights(model), weights)


def test_lora_on_fused_experts_is_merged(ranks):
    targets_parameters = "target_parameters" in peft.LoraConfig.__dataclass_fields__
    if not targets_parameters or Version(transformers.__version__) < Version("5"):
        pytest.skip("needs transformers 5")
    config = transformers.MixtralConfig(vocab_size=101, num_key_value_heads=2, num_local_experts=4, **SIZES)
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    lora = peft.LoraConfig(init_lora_weights=False, **targets)
    engine = Setup(3, "fp32").start(model := peft.get_peft_model(transformers.MixtralForCausalLM(config), lora)).engine
    found = streamed(engine, merge_adapters=True)
    deepspeed_clean.release(engine, weights="device")  # A GPU rounds differently.
    assert_equal(found, dict(model.merge_and_unload().state_dict()))
