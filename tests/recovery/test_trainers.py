"""With `split_batches_on_oom`, a Trainer whose batches do not fit trains and logs as one whose batches do."""

import logging
import random

import datasets
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
import trl

import deepspeed_clean
from deepspeed_clean import OptionError, StepFailedError
from deepspeed_clean.callbacks.transformers import split_batches_on_oom

from rig import hugging_face as hf
from rig import training
from rig.setups import two_ranks

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 64,
}
TIMES = ("train_runtime", "train_samples_per_second", "train_steps_per_second")


def model(kind=transformers.LlamaForCausalLM, **settings):
    torch.manual_seed(0)
    return kind(kind.config_class(**SMALL, pad_token_id=0, **settings))


def arguments(stage, kind=transformers.TrainingArguments, **changes):
    """In fp32 and with SGD, a wrong weight for any token shows in the result."""
    config = {
        key: value for key, value in hf.config_without_optimizer(stage).items() if key not in ("bf16", "scheduler")
    }
    settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 3, "logging_steps": 1}
    settings |= {"bf16": False, "optim": "sgd", "learning_rate": 0.5, "warmup_steps": 1}
    return hf.arguments(config | {"zero_allow_untested_optimizer": True}, kind, **settings | changes)


def texts(count):
    choose = random.Random(0)
    return [" ".join(str(choose.randrange(2, 60)) for _ in range(choose.randrange(2, 12))) for _ in range(count)]


def tokenized(labels):
    rows = (hf.tokenizer()(text, return_token_type_ids=False) for text in texts(48))
    return [{**row, "labels": labels(row["input_ids"])} for row in rows]


def causal(stage, kind=transformers.Trainer, **options):
    rows = tokenized(lambda tokens: [-100] * len(tokens) if tokens[0] % 5 == 0 else tokens)
    collator = transformers.DataCollatorForSeq2Seq(hf.tokenizer())
    return kind(args=arguments(stage), model=model(), train_dataset=rows, data_collator=collator, **options)


class WithMeanLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


def classifier(stage):
    args, rows = arguments(stage), tokenized(lambda tokens: tokens[0] % 2)
    made = model(transformers.LlamaForSequenceClassification)
    return transformers.Trainer(made, args, train_dataset=rows, processing_class=hf.tokenizer())


def sft(stage, lora=None, **changes):
    changes["pad_to_multiple_of"] = 8  # On some GPUs TRL would choose 128, which no limit here allows.
    args, rows = arguments(stage, trl.SFTConfig, **changes), datasets.Dataset.from_dict({"text": texts(200)})
    return trl.SFTTrainer(model(), args, train_dataset=rows, processing_class=hf.tokenizer(), peft_config=lora)


def dpo(stage, **changes):
    args, words = arguments(stage, trl.DPOConfig, **changes), texts(144)
    rows = {
        "prompt": words[:48],
        "chosen": [f" {each} " for each in words[48:96]],
        "rejected": [f" {each} " for each in words[96:]],
    }
    return trl.DPOTrainer(
        model(), model(), args=args, train_dataset=datasets.Dataset.from_dict(rows), processing_class=hf.tokenizer()
    )


KINDS = {
    "causal": lambda: causal(3),
    "a mean loss": lambda: causal(1, WithMeanLoss),
    "classifier": lambda: classifier(0),
    "sft with lora": lambda: sft(2, peft.LoraConfig(r=2, init_lora_weights=False)),
    "sft, packed": lambda: sft(3, packing=True, max_length=16, per_device_train_batch_size=2),
    "sft, in one row": lambda: sft(2, packing=True, padding_free=True, max_length=16, per_device_train_batch_size=2),
    "dpo": lambda: dpo(3),
}


def limit(trainer, fits, at_step=1):
    """Makes the last rank run out of memory in that step, unless `fits(tokens)`. Returns each pass's step and size."""
    seen = []

    def hook(module, args, output):
        seen.append((trainer.state.global_step, len(args[0])))
        if trainer.state.global_step == at_step and dist.get_rank() == dist.get_world_size() - 1 and not fits(args[0]):
            raise torch.OutOfMemoryError("CUDA out of memory.")

    trainer.model.get_input_embeddings().register_forward_hook(hook)
    return seen


def outcome(trainer):
    trainer.train()
    logs = [{key: value for key, value in entry.items() if key not in TIMES} for entry in trainer.state.log_history]
    weights = training.weights(trainer.model)
    deepspeed_clean.release(trainer)
    return logs, weights


@two_ranks
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sample(len(KINDS))
def test_weights_and_logs_are_as_without_the_split(ranks, kind):
    lines = []
    logging.getLogger("deepspeed_clean").addFilter(lambda record: lines.append(record.getMessage()))
    logs, weights = outcome(KINDS[kind]())
    split_batches_on_oom(trainer := KINDS[kind]())
    fits = {"dpo": lambda tokens: len(tokens) == 2, "sft, in one row": lambda tokens: tokens.numel() <= 12}
    seen = limit(trainer, fits.get(kind, lambda tokens: len(tokens) == 1))
    split_logs, split_weights = outcome(trainer)

    assert split_logs == [pytest.approx(entry, rel=1e-4, abs=1e-5) for entry in logs]
    for name, weight in weights.items():
        assert torch.allclose(split_weights[name], weight, atol=2e-6), name
    assert [size for step, size in seen if step == 2] == [size for step, size in seen if step == 0]
    assert lines == [] if dist.get_rank() else lines[0].startswith("Step 2 ran out of memory on rank(s) [1]")
    assert kind.startswith("sft,") or dist.get_rank() or [line[-8:] for line in lines] == ["2 parts.", "4 parts."]


@two_ranks
def test_a_run_that_fits_is_the_same_to_the_bit_and_other_failures_are_raised(ranks):
    logs, weights = outcome(causal(2))
    for _ in range(2):
        split_batches_on_oom(trainer := causal(2))
    found_logs, found = outcome(trainer)
    assert found_logs == [pytest.approx(entry) for entry in logs]
    assert all(torch.equal(found[name], weight) for name, weight in weights.items())

    for fits, message in ((lambda _: False, "A single sample does not fit"), (lambda _: 1 / 0, "ZeroDivisionError")):
        split_batches_on_oom(trainer := causal(2))
        limit(trainer, fits)
        with pytest.raises(StepFailedError, match=message) as caught:
            trainer.train()
        assert caught.value.ranks == [1] and trainer.model_wrapped.global_steps == 1
        deepspeed_clean.release(trainer)


def test_the_loss_that_balances_experts_is_not_counted_for_each_piece(ranks):
    def first_loss(fits):
        args = arguments(1, max_steps=1, gradient_accumulation_steps=1)
        experts = model(
            transformers.MixtralForCausalLM, num_key_value_heads=2, output_router_logits=True, router_aux_loss_coef=1.0
        )
        split_batches_on_oom(
            trainer := transformers.Trainer(
                experts, args, train_dataset=[{"input_ids": [3, 4, 5], "labels": [3, 4, 5]}] * 4
            )
        )
        limit(trainer, fits, at_step=0)
        return outcome(trainer)[0][0]["loss"]

    assert first_loss(lambda tokens: len(tokens) == 1) == pytest.approx(first_loss(lambda _: True), rel=1e-4)


def test_what_cannot_be_split_is_refused(ranks):
    for make, message in {
        lambda: torch.nn.Linear(1, 1): "Expected a transformers Trainer",
        lambda: hf.trainer(None): "does not use DeepSpeed",
        lambda: dpo(2, loss_type="aot"): "'aot' is no mean over pairs",
    }.items():
        with pytest.raises(OptionError, match=message):
            split_batches_on_oom(make())
    split_batches_on_oom(trainer := causal(2))
    collate = trainer.data_collator
    trainer.data_collator = lambda rows: {**collate(rows), "patches": torch.zeros(7, 3)}
    limit(trainer, lambda _: False)
    with pytest.raises(OptionError, match="'patches' does not have one row for each sample"):
        trainer.train()
