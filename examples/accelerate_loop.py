"""One model, trained under ZeRO-3 and then under ZeRO-2, with a new Accelerator for each.

torchrun examples/accelerate_loop.py
"""

import torch
from accelerate import Accelerator, DeepSpeedPlugin

import deepspeed_clean

model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh(), torch.nn.Linear(256, 1))
inputs = torch.randn(8, 256)


def config_for(stage):
    return {"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**6}}


for stage in (3, 2):
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config_for(stage)))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-4))
    for _ in range(5):
        loss = (model(inputs.to(accelerator.device)) - 1).square().mean()
        accelerator.backward(loss)
    deepspeed_clean.release(accelerator)  # On every rank.
    model = accelerator.unwrap_model(model)  # The plain model, with its trained weights.
    accelerator.print(f"ZeRO-{stage}: loss {loss.item():.4f}")
