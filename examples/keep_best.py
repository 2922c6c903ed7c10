"""Keep the best model of a ZeRO-3 run on disk, and go back to it when training gets worse.

torchrun --nproc-per-node 2 examples/keep_best.py FOLDER
"""

import math
import sys

import deepspeed
import torch
from torch import nn

import deepspeed_clean

CONFIG = {
    "train_micro_batch_size_per_gpu": 64,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 10**6},
}
RATES = (1e-2, 1e-2, 3.0, 1e-3)  # The third epoch diverges.
folder = sys.argv[1]

deepspeed.init_distributed()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 16))
engine, optimizer, *_ = deepspeed.initialize(
    model=model, optimizer=torch.optim.AdamW(model.parameters()), config=CONFIG
)
held_out = torch.randn(64, 16).to(engine.device, torch.bfloat16)


def loss_on(inputs):
    return nn.functional.mse_loss(engine(inputs), inputs.sin())


def train_and_evaluate(rate):
    """Every rank has the same held-out data, so all make the same choice below."""
    optimizer.param_groups[0]["lr"] = rate
    for _ in range(10):
        engine.backward(loss_on(torch.randn_like(held_out)))
        engine.step()
    with torch.no_grad():
        loss = loss_on(held_out).item()
    print(f"held-out loss {loss:.3f}")
    return loss


best = math.inf
for rate in RATES:
    loss = train_and_evaluate(rate)
    if loss < best:
        best = loss
        deepspeed_clean.save_weights(engine, folder, master=True)
    else:
        deepspeed_clean.load_weights(engine, folder, reset_optimizer=True)
