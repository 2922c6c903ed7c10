"""After `send_weights`, a real vLLM computes what the engine does."""

import contextlib
import os
import re
import signal
from pathlib import Path

import peft
import psutil
import pytest
import torch
import torch.distributed as dist
import transformers

import deepspeed_clean
from deepspeed_clean import GeneratorError, OptionError, RankError, send_weights
from deepspeed_clean.weights import stream

from rig import families, generators
from rig import ranks as runner
from rig.faults import at_all_gather, raising, within
from rig.generators import distance, model, running
from rig.ranks import from_all
from rig.training import Setup

pytestmark = generators.needs_vllm

DOCS = Path(__file__).parents[2] / "docs/generators.md"


def lora(base, *targets):
    return peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=list(targets), init_lora_weights=False))


MODELS = {
    "llama": (model, lambda base: base),
    "qwen with lora": (lambda: model("Qwen2ForCausalLM"), lambda base: lora(base, "q_proj", "v_proj", "down_proj")),
    "tied": (lambda: model("Qwen3ForCausalLM", tie_word_embeddings=True), lambda base: base),
}


def saved(folder, made):
    if dist.get_rank() == 0:
        made.save_pretrained(folder)
    from_all()
    return made


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(("mode", "ranks"), [("here", 1), ("apart", 1), ("each", 2), ("apart", 2)])
@pytest.mark.sample(1, "each-2-qwen")
def test_log_probabilities_agree_only_afterwards(ranks, mode, kind, tmp_path):
    stream.BUCKET_BYTES = 50_000  # A layer of vLLM's then spans several buckets.
    make, adapt = MODELS[kind]
    engine = Setup(3 if kind != "tied" else 2).start(adapt(saved(tmp_path, make()))).engine
    with running(tmp_path, mode) if mode == "each" or dist.get_rank() == 0 else contextlib.nullcontext() as llm:
        for sleeping in (contextlib.nullcontext(), deepspeed_clean.asleep(engine, folder=tmp_path)):
            families.train(engine, range(3))
            before = distance(llm, engine)
            with sleeping:
                send_weights(engine, llm)
            after = distance(llm, engine)
            assert llm is None or after < 0.05 < before
        from_all()


def test_what_vllm_cannot_represent_is_refused_before_anything_is_sent(ranks, tmp_path):
    def tied(**settings):
        return model(seed=1, tie_word_embeddings=True, **settings)

    with_value_head = tied()
    with_value_head.value_head = torch.nn.Linear(128, 1)
    engine = Setup(1).start(saved(tmp_path, model(tie_word_embeddings=True))).engine
    with running(tmp_path, "here") as llm:
        expected = generators.next_token(llm)
        for message, other in {
            "both its embeddings and its head": lora(tied(), "lm_head"),
            "embeddings and its head": model(),
            "value_head": with_value_head,
            r"only a part of 'model.layers.0.mlp.gate_proj.weight'": tied(intermediate_size=256),
            "cannot take these weights": tied(vocab_size=130),
            r"has 'model.layers.1.*no weight": tied(num_hidden_layers=1),
        }.items():
            with pytest.raises(OptionError, match=f"{message}.*Nothing was changed"):
                send_weights(other, llm)
            llm.reset_prefix_cache()
            assert generators.next_token(llm) == expected
        for wrong, message in ((None, "No rank has passed"), (engine, "must be a vLLM LLM")):
            with pytest.raises(OptionError, match=message):
                send_weights(engine, wrong)

        # Its end takes the default group along.
        families.train(engine, range(2))
        send_weights(engine, llm)
        llm.llm_engine.engine_core.shutdown()
    with pytest.raises(RankError, match=r"vLLM in this process.*portable=True"):
        families.train(engine)
    runner.join_again()
    point = deepspeed_clean.snapshot(engine, portable=True)
    deepspeed_clean.release(engine)
    point.restore(into=(new := Setup(1).start(model(tie_word_embeddings=True)).engine))
    families.train(new)
    assert new.global_steps == 3


@pytest.mark.parametrize("ranks", [2])
def test_a_generator_that_stalls_or_dies_is_an_error_on_every_rank_and_training_goes_on(ranks, tmp_path):
    stream.BUCKET_BYTES = 50_000
    engine, has_one = Setup(3).start(saved(tmp_path, model())).engine, dist.get_rank() == 0
    with running(tmp_path, "apart") if has_one else contextlib.nullcontext() as llm:
        core = [each for each in psutil.Process().children() if "EngineCore" in " ".join(each.cmdline())]
        assert len(core) == has_one

        def fails_at(action, error):
            with at_all_gather(4, action), within(5), pytest.raises(error if has_one else RankError):
                send_weights(engine, llm, timeout=5)
            families.train(engine)

        def signal_core(number):
            return lambda: [os.kill(each.pid, number) for each in core]

        send_weights(engine, llm)
        fails_at(signal_core(signal.SIGSTOP), GeneratorError)
        signal_core(signal.SIGCONT)()
        fails_at(raising(KeyboardInterrupt) if has_one else lambda: None, KeyboardInterrupt)
        send_weights(engine, llm)
        assert (distance(llm, engine) or 0) < 0.05
        fails_at(signal_core(signal.SIGKILL), GeneratorError)


@pytest.mark.sample(0)
@pytest.mark.parametrize("mode", ["apart"])
def test_the_docs_send_all_weights_or_only_the_adapter(ranks, mode, tmp_path):
    engine = Setup(3).start(lora(saved(tmp_path, model()), "q_proj", "v_proj")).engine
    whole, adapter = re.findall(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL)[:2]
    with running(tmp_path, mode, enable_lora=True, max_lora_rank=8) as llm:
        variables = {"deepspeed_clean": deepspeed_clean, "engine": engine, "llm": llm}
        for _ in range(2):
            families.train(engine, range(3))
            exec(adapter.replace("/dev/shm", str(tmp_path)), variables)
            assert distance(llm, engine, lora_request=variables["request"]) < 0.05 < distance(llm, engine)
        exec(whole, variables)
        assert distance(llm, engine) < 0.05


@pytest.mark.sample(0)
@pytest.mark.parametrize("kind", ["MixtralForCausalLM"])
def test_experts(ranks, kind, tmp_path):
    engine = Setup(3).start(saved(tmp_path, model(kind, num_local_experts=2))).engine
    with running(tmp_path, "here") as llm:
        assert distance(llm, engine) < 0.05
        families.train(engine, range(3))
        send_weights(engine, llm)
        assert distance(llm, engine) < 0.05


@pytest.mark.sample(0)
@pytest.mark.parametrize("stage", [3])
def test_qlora_arrives_dequantized(ranks, stage, tmp_path):
    saved(tmp_path, model())
    four_bit = {"bnb_4bit_compute_dtype": torch.bfloat16, "bnb_4bit_quant_storage": torch.bfloat16}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **four_bit)
    base = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=config, dtype=torch.bfloat16
    )
    deepspeed_clean.patch()
    engine = Setup(stage).start(lora(base, "q_proj", "up_proj")).engine
    with running(tmp_path, "here") as llm:
        before = distance(llm, engine)
        send_weights(engine, llm)
        assert distance(llm, engine) < 0.05 < before
