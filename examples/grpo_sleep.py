"""GRPO with a generator on the trainer's GPU. They do not fit together, so the trainer sleeps while it generates.

torchrun examples/grpo_sleep.py --model NAME [--cap-gib 6 --cache-gib 4] [--no-sleep]
"""

import argparse
import copy
import tempfile

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

import deepspeed_clean
from deepspeed_clean.callbacks.trl import sleep_while_generating

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--cap-gib", type=float, default=6, help="how much of the GPU this process may use")
parser.add_argument("--cache-gib", type=float, default=5, help="what the generator reserves for keys and values")
parser.add_argument("--no-sleep", action="store_true")
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_per_process_memory_fraction(options.cap_gib * 2**30 / torch.cuda.mem_get_info()[1])
deepspeed_clean.patch()

tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
tokenizer.pad_token = tokenizer.eos_token
policy = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
generator = copy.deepcopy(policy).eval()


def rollout(prompts, trainer):
    """It stands for vLLM, which takes the latest weights and reserves most of the GPU while it is awake."""
    generator.to(device)
    deepspeed_clean.load_weights(generator, deepspeed_clean.iter_weights(trainer))
    cache = torch.empty(int(options.cache_gib * 2**30), dtype=torch.uint8, device=device)
    inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(device)
    tokens = generator.generate(**inputs, do_sample=True, max_new_tokens=8, pad_token_id=tokenizer.pad_token_id)
    completions = tokens[:, inputs["input_ids"].shape[1] :].tolist()
    del cache
    generator.cpu()
    return {"prompt_ids": tokenizer(prompts)["input_ids"], "completion_ids": completions, "logprobs": None}


def digits(completions, **_):
    return [sum(map(str.isdigit, text)) / 10 for text in completions]


config = {
    "train_micro_batch_size_per_gpu": "auto",
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10**7, "allgather_bucket_size": 10**7},
}
settings = {"max_steps": 4, "logging_steps": 1, "save_strategy": "no", "use_cpu": device == "cpu"}
args = GRPOConfig(tempfile.mkdtemp(), deepspeed=config, bf16=True, beta=0.04, learning_rate=1e-4, **settings)
prompts = Dataset.from_dict({"prompt": ["2 4 6", "3 6 9"] * 4})
trainer = GRPOTrainer(policy, digits, args, prompts, processing_class=tokenizer, rollout_func=rollout)
if not options.no_sleep:
    sleep_while_generating(trainer)
trainer.train()
print("Rewards:", *(f"{entry['reward']:.3f}" for entry in trainer.state.log_history if "reward" in entry))
print("KL:", *(f"{entry['kl']:.6f}" for entry in trainer.state.log_history if "kl" in entry))
deepspeed_clean.release(trainer)
