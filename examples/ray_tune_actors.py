"""A Ray Tune search whose trials share one actor, and so one process.

python examples/ray_tune_actors.py OUTPUT_FOLDER [--model NAME] [--stage 2]
"""

import argparse
import os
import tempfile
from pathlib import Path

import torch
from ray import tune
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import deepspeed_clean


def trial(config):
    if not torch.distributed.is_initialized():  # The actor is a world of one rank, for as long as it lives.
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        torch.distributed.init_process_group(backend, f"file://{tempfile.mkdtemp()}/store", rank=0, world_size=1)
    tokens = AutoTokenizer.from_pretrained(config["model"])("2 4 6 8 10 12 14 16", return_tensors="pt").input_ids[0]
    zero = {"stage": config["stage"], "reduce_bucket_size": "auto"}
    args = TrainingArguments(
        f"{config['output']}/{config['rate']}",
        deepspeed={"train_micro_batch_size_per_gpu": "auto", "bf16": {"enabled": "auto"}, "zero_optimization": zero},
        learning_rate=config["rate"],
        bf16=True,
        max_steps=2,
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
    )
    model = AutoModelForCausalLM.from_pretrained(config["model"])
    trainer = Trainer(model, args, train_dataset=[{"input_ids": tokens, "labels": tokens}] * 8)
    try:
        loss = trainer.train().training_loss
    finally:  # Also when a scheduler stops the trial, or it fails.
        deepspeed_clean.release()
    trainer.save_model()
    return {"loss": loss}


def search(trial, **settings):
    return tune.Tuner(
        tune.with_resources(trial, {"cpu": 1, "gpu": int(torch.cuda.is_available())}),
        param_space={"rate": tune.grid_search([1e-4, 3e-4, 1e-3]), **settings},
        tune_config=tune.TuneConfig(metric="loss", mode="min", reuse_actors=True, max_concurrent_trials=1),
        run_config=tune.RunConfig(storage_path=settings["output"]),
    ).fit()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=lambda path: str(Path(path).resolve()))
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--stage", type=int, default=3)
    print("Best rate:", search(trial, **vars(parser.parse_args())).get_best_result().config["rate"])
