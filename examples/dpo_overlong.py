"""DPO under a memory cap, on data with a few pairs that are too long for it. Those steps are repeated in parts.

torchrun --nproc-per-node 2 examples/dpo_overlong.py --model NAME [--room-gib 1] [--no-split]
"""

import argparse
import ctypes
import resource
import tempfile

import psutil
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer

import deepspeed_clean
from deepspeed_clean.callbacks.transformers import split_batches_on_oom

M_MMAP_THRESHOLD = -3

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--room-gib", type=float, default=2, help="what a rank may take beyond its level after one step")
parser.add_argument("--words", type=int, default=500, help="the length of an overlong answer")
parser.add_argument("--no-split", action="store_true")
options = parser.parse_args()
has_gpu = torch.cuda.is_available()
deepspeed_clean.patch()


class Cap(TrainerCallback):
    """It makes any machine a small one."""

    def on_step_end(self, args, state, control, **_):
        room = int(options.room_gib * 2**30)
        if state.global_step == 1 and has_gpu:
            torch.cuda.set_per_process_memory_fraction(
                (torch.cuda.memory_allocated() + room) / torch.cuda.mem_get_info()[1]
            )
        elif state.global_step == 1:
            ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**17)  # Or memory that has been freed would count too.
            resource.setrlimit(
                resource.RLIMIT_DATA, (psutil.Process().memory_info().data + room, resource.RLIM_INFINITY)
            )


config = {
    "train_micro_batch_size_per_gpu": "auto",
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 10**7},
}
settings = {"num_train_epochs": 1, "logging_steps": 1, "save_strategy": "no", "train_sampling_strategy": "sequential"}
settings |= {"per_device_train_batch_size": 8, "gradient_checkpointing": False, "learning_rate": 1e-5}
args = DPOConfig(tempfile.mkdtemp(), deepspeed=config, bf16=has_gpu, use_cpu=not has_gpu, **settings)

lengths = [options.words if number in (20, 45) else 3 for number in range(64)]
pairs = Dataset.from_list([{"prompt": "2 4", "chosen": " 6" * words + " ", "rejected": " 7 7 "} for words in lengths])
tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.eos_token
policy, reference = (AutoModelForCausalLM.from_pretrained(options.model) for _ in range(2))

trainer = DPOTrainer(policy, reference, args, train_dataset=pairs, processing_class=tokenizer, callbacks=[Cap()])
if not options.no_split:
    split_batches_on_oom(trainer)
trainer.train()
print("Losses:", *(f"{entry['loss']:.4f}" for entry in trainer.state.log_history if "loss" in entry))
deepspeed_clean.release(trainer)
