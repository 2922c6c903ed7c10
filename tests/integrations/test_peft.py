"""LoRA under ZeRO-3 with both offloads, then merged and served in the same process."""

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

import deepspeed_clean

from rig import hugging_face as hf
from rig.setups import one_and_two_ranks, two_ranks
from rig.training import weights


def train_merge_and_reload(kind, source, task, targets, folder):
    args = hf.arguments(hf.config(3, offload=True), learning_rate=0.01, per_device_train_batch_size=1)
    lora = peft.LoraConfig(task_type=task, r=4, target_modules=targets)
    model = peft.get_peft_model(kind.from_pretrained(source), lora)
    assert not hf.is_whole(model)
    trainer = transformers.Trainer(model, args, train_dataset=hf.rows())
    trainer.train()
    trained = weights(model)

    deepspeed_clean.release(trainer)

    tokens = hf.rows(1)[0]["input_ids"][None]
    assert all(torch.equal(param, trained[name]) for name, param in model.named_parameters())
    with torch.no_grad():
        adapted = model.eval()(input_ids=tokens).logits.float()
        with model.disable_adapter():
            original = model(input_ids=tokens).logits.float()
        merged = model.merge_and_unload()
        logits = merged(tokens).logits
    assert (logits - adapted).norm() < (original - adapted).norm() / 2
    # The ranks generate different amounts, which would hang if they still had to keep in step.
    count = 2 + dist.get_rank()
    assert merged.generate(tokens, min_new_tokens=count, max_new_tokens=count, do_sample=False).shape[1] > count
    merged.save_pretrained(folder)
    dist.barrier()
    with torch.no_grad():
        assert torch.equal(hf.load(folder, kind)(tokens).logits, logits)


@two_ranks
def test_distilgpt2(ranks, tmp_path):
    kind = transformers.AutoModelForCausalLM
    train_merge_and_reload(kind, "distilbert/distilgpt2", "CAUSAL_LM", ["c_attn"], tmp_path)


@one_and_two_ranks
@pytest.mark.sample(1)
def test_bart(ranks, tmp_path):
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 128}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.BartConfig(vocab_size=hf.VOCABULARY, d_model=64, init_std=0.1, **sizes)
    transformers.BartForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    dist.barrier()
    kind = transformers.AutoModelForSeq2SeqLM
    train_merge_and_reload(kind, tmp_path / "base", "SEQ_2_SEQ_LM", ["q_proj", "v_proj"], tmp_path / "merged")


@pytest.mark.parametrize("stage", [2, 3])
def test_the_adapter_alone_can_be_saved(ranks, stage, tmp_path):
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["q_proj"])
    trainer = hf.trained(stage, model=lambda: peft.get_peft_model(hf.llama(), lora))
    trained = {name: weight for name, weight in weights(trainer.model).items() if "lora" in name}

    deepspeed_clean.release(trainer)
    trainer.save_model(tmp_path)

    saved = peft.load_peft_weights(str(tmp_path), device="cpu")
    assert all(torch.equal(saved[name.replace(".default", "")], weight) for name, weight in trained.items())
