"""LoRA under ZeRO-3 with both offloads; then merge, generate and save in the same process.

torchrun examples/peft_merge.py OUTPUT_FOLDER [--model NAME]
"""

import argparse

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import deepspeed_clean

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("output")
parser.add_argument("--model", default="distilbert/distilgpt2")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
tokens = tokenizer("2 4 6 8 10 12 14 16", return_tensors="pt").input_ids
offload = {"device": "cpu", "pin_memory": True}
config = {
    "train_micro_batch_size_per_gpu": "auto",
    "bf16": {"enabled": "auto"},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": offload,
        "offload_param": offload,
        "reduce_bucket_size": "auto",
    },
    "zero_force_ds_cpu_optimizer": False,  # PyTorch's optimizer needs no compiler.
}
args = TrainingArguments(
    options.output, deepspeed=config, bf16=True, max_steps=3, save_strategy="no", use_cpu=not torch.cuda.is_available()
)
lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
model = get_peft_model(AutoModelForCausalLM.from_pretrained(options.model), lora)
trainer = Trainer(model, args, train_dataset=[{"input_ids": tokens[0], "labels": tokens[0]}] * 8)

trainer.train()
deepspeed_clean.release(trainer)  # On every rank. The model is now whole, on the host.

merged = model.merge_and_unload().eval()
print("Generated:", tokenizer.decode(merged.generate(tokens, max_new_tokens=4)[0]))
merged.save_pretrained(options.output)
