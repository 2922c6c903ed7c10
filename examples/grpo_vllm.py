"""GRPO at ZeRO-3 with LoRA and a colocated vLLM. The model learns to go on with numbers.

torchrun examples/grpo_vllm.py [--model NAME] [--steps 20] [--folder PATH]
"""

import argparse
import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

import deepspeed_clean
from deepspeed_clean.callbacks.trl import sleep_while_generating

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--folder", help="where the trainer sleeps, if not in host memory")
options = parser.parse_args()
has_gpu = torch.cuda.is_available()
deepspeed_clean.patch()


def digits(completions, **_):
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


args = GRPOConfig(
    tempfile.mkdtemp(),
    deepspeed={
        "train_micro_batch_size_per_gpu": "auto",
        "bf16": {"enabled": "auto"},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 10**7},
    },
    use_vllm=True,
    vllm_mode="colocate",
    vllm_enable_sleep_mode=has_gpu,
    vllm_max_model_length=64,
    per_device_train_batch_size=16,
    max_completion_length=6,
    max_steps=options.steps,
    num_generations=4,
    learning_rate=1e-3,
    lr_scheduler_type="constant",
    logging_steps=1,
    save_strategy="no",
    gradient_checkpointing=False,
    disable_dropout=True,
    bf16=has_gpu,
    use_cpu=not has_gpu,
)
prompts = Dataset.from_dict({"prompt": ["The answer is", "It happened in", "The price rose to", "Chapter"]})
trainer = GRPOTrainer(options.model, digits, args, prompts, peft_config=LoraConfig(target_modules="all-linear"))
sleep_while_generating(trainer, folder=options.folder)
trainer.train()
print("Rewards:", *(f"{entry['reward']:.3f}" for entry in trainer.state.log_history if "reward" in entry))
print(deepspeed_clean.release(trainer))
