"""Three LLaMA-Factory runs in one process. It never hands back its Trainer, so `release()` finds the engines.

torchrun examples/llama_factory_runs.py OUTPUT_FOLDER [--model NAME] [--stage 2]
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from llamafactory.train.tuner import run_exp

import deepspeed_clean

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("output")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--stage", type=int, default=3)
options = parser.parse_args()

config = {
    "train_micro_batch_size_per_gpu": "auto",
    "bf16": {"enabled": "auto"},
    "zero_optimization": {
        "stage": options.stage,
        "reduce_bucket_size": "auto",
        "stage3_gather_16bit_weights_on_model_save": True,
    },
}
with tempfile.TemporaryDirectory() as data:
    row = {"instruction": "2 4 6 8", "input": "", "output": "10 12"}
    Path(data, "counting.json").write_text(json.dumps([row] * 8))
    Path(data, "dataset_info.json").write_text(json.dumps({"counting": {"file_name": "counting.json"}}))
    settings = {
        "model_name_or_path": options.model,
        "stage": "sft",
        "do_train": True,
        "finetuning_type": "full",
        "dataset_dir": data,
        "dataset": "counting",
        "template": "empty",
        "max_steps": 2,
        "per_device_train_batch_size": 2,
        "bf16": True,
        "use_cpu": not torch.cuda.is_available(),
        "deepspeed": config,
        "save_strategy": "no",
        "report_to": "none",
    }
    for rate in (1e-4, 3e-4, 1e-3):
        run_exp(settings | {"learning_rate": rate, "output_dir": f"{options.output}/{rate}"})
        print(deepspeed_clean.release(weights="discard"))  # On every rank. The run has saved its model.
