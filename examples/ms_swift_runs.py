"""Three ms-swift runs in one process. It never hands back its Trainer, so `release()` finds the engines.

torchrun examples/ms_swift_runs.py OUTPUT_FOLDER [--model NAME] [--stage 2]
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from swift import SftArguments, sft_main

import deepspeed_clean

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("output")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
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
    Path(data, "counting.json").write_text(json.dumps([{"query": "2 4 6 8", "response": "10 12"}] * 8))
    settings = {
        "model": options.model,
        "model_type": "llama",
        "use_hf": True,
        "check_model": False,  # Otherwise each run contacts ModelScope.
        "template": "default",
        "tuner_type": "full",
        "dataset": [f"{data}/counting.json"],
        "max_steps": 2,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 1,
        "dataloader_num_workers": 0,
        "torch_dtype": "bfloat16",
        "use_cpu": not torch.cuda.is_available(),
        "ddp_backend": "nccl" if torch.cuda.is_available() else "gloo",
        "deepspeed": config,
        "save_only_model": True,
        "add_version": False,
        "report_to": ["none"],
    }
    for rate in (1e-4, 3e-4, 1e-3):
        sft_main(SftArguments(**settings, learning_rate=rate, output_dir=f"{options.output}/{rate}"))
        print(deepspeed_clean.release(weights="discard"))  # On every rank. The run has saved its model.
