"""A sweep that never calls `destroy()`. With `patch()` its memory is flat; without, each engine stays for good.

deepspeed --num_gpus 1 examples/sweep_without_destroy.py --stage 3 [--no-patch] [--size gpt2-xl]
"""

import argparse
import copy
import gc

import deepspeed
import psutil
import torch
from torch import nn

import deepspeed_clean

# Layers, width, attention heads and vocabulary.
SIZES = {"small": (2, 256, 4, 1000), "gpt2-xl": (48, 1600, 25, 50257)}


def build_model(size):
    layers, width, heads, vocabulary = SIZES[size]
    with torch.device(deepspeed.get_accelerator().current_device_name()):
        blocks = [Block(width, heads) for _ in range(layers)]
        return nn.Sequential(nn.Embedding(vocabulary, width), *blocks, nn.LayerNorm(width)).bfloat16()


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        query, key, value = self.project(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def trial(template, stage):
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "torch_adam": True, "fused": True}},
        "zero_force_ds_cpu_optimizer": False,  # PyTorch's optimizer needs no compiler.
        "zero_optimization": {
            "stage": stage,
            "offload_optimizer": {"device": "cpu", "pin_memory": True},
            "reduce_bucket_size": 10**7,
        },
    }
    engine, *_ = deepspeed.initialize(model=copy.deepcopy(template), config=config)
    tokens = torch.arange(16, device=engine.device)[None]
    engine.backward(engine(tokens).float().mean())
    engine.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stage", type=int, choices=(1, 2, 3), default=2)
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--trials", type=int, default=5)
    parser.add_argument("--no-patch", action="store_true")
    parser.add_argument("--local_rank", help="passed by DeepSpeed's launcher")
    arguments = parser.parse_args()

    if not arguments.no_patch:
        deepspeed_clean.patch()
    deepspeed.init_distributed()
    template = build_model(arguments.size)
    for number in range(1, arguments.trials + 1):
        trial(template, arguments.stage)
        gc.collect()
        device, host = torch.cuda.memory_allocated() / 2**20, psutil.Process().memory_info().rss / 2**20
        print(f"after trial {number}: {device:,.1f} MiB on the GPU, {host:,.0f} MiB resident")


if __name__ == "__main__":
    main()
