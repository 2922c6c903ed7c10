"""An Optuna search with transformers' Trainer, then a final run whose model is saved and served.

torchrun examples/trainer_sweep.py OUTPUT_FOLDER [--model NAME]
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import deepspeed_clean

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("output")
parser.add_argument("--model", default="distilbert/distilgpt2")
options = parser.parse_args()

tokens = AutoTokenizer.from_pretrained(options.model)("2 4 6 8 10 12 14 16", return_tensors="pt").input_ids[0]
data = [{"input_ids": tokens, "labels": tokens}] * 8
config = {
    "train_micro_batch_size_per_gpu": "auto",
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"},
}
args = TrainingArguments(
    options.output, deepspeed=config, bf16=True, max_steps=3, save_strategy="no", use_cpu=not torch.cuda.is_available()
)


def load_model():
    return AutoModelForCausalLM.from_pretrained(options.model)


def space(trial):
    return {"learning_rate": trial.suggest_float("learning_rate", 1e-5, 1e-3, log=True)}


deepspeed_clean.patch()  # Each trial is freed before the next one's model loads.
trainer = Trainer(args=args, model_init=load_model, train_dataset=data, eval_dataset=data)
best = trainer.hyperparameter_search(space, n_trials=3, backend="optuna")

# Only rank 0 learns the result.
chosen = [best and best.hyperparameters["learning_rate"]]
torch.distributed.broadcast_object_list(chosen)
args.learning_rate = chosen[0]
trainer.train()

print(deepspeed_clean.release(trainer))  # On every rank.
trainer.save_model()  # The real weights, even after ZeRO-3.
print(f"The next model is whole: {load_model().num_parameters():,} parameters")
