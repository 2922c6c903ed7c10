"""DPO with two values of beta. Each run has two engines: the policy's and the reference model's.

torchrun examples/trl_dpo.py OUTPUT_FOLDER [--model NAME]
"""

import argparse

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer

import deepspeed_clean

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("output")
parser.add_argument("--model", default="distilbert/distilgpt2")
options = parser.parse_args()

pairs = Dataset.from_list([{"prompt": "2 4 6", "chosen": " 8 10 ", "rejected": " 7 9 "}] * 8)
config = {
    "train_micro_batch_size_per_gpu": "auto",
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"},
}
settings = {"max_steps": 3, "save_strategy": "no", "use_cpu": not torch.cuda.is_available()}

for beta in (0.1, 0.5):
    args = DPOConfig(options.output, beta=beta, deepspeed=config, bf16=True, **settings)
    policy, reference = (AutoModelForCausalLM.from_pretrained(options.model) for _ in range(2))
    trainer = DPOTrainer(policy, reference, args, train_dataset=pairs)
    trainer.train()
    print(deepspeed_clean.release(trainer))  # Both engines.
    trainer.save_model(f"{options.output}/beta-{beta}")
