"""Model editing in a loop: train a LoRA adapter under ZeRO-3, get the model back whole, merge, and go on.

deepspeed --num_gpus 1 examples/lora_zero3.py
"""

import deepspeed
import torch
from torch import nn

import deepspeed_clean

WIDTH = 256
CONFIG = {
    "train_micro_batch_size_per_gpu": 8,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 3e-3, "torch_adam": True}},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 10**6, "stage3_param_persistence_threshold": 0},
}


class LoRA(nn.Module):
    """A frozen linear layer plus a trainable update of low rank."""

    def __init__(self, base, rank=8):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))

    @torch.no_grad()
    def merged(self):
        self.base.weight += self.up.weight @ self.down.weight
        return self.base


def edit(model, inputs, targets):
    """Teach the model to answer these inputs with these targets."""
    adapted = nn.Sequential(*(LoRA(layer) if isinstance(layer, nn.Linear) else layer for layer in model))
    trainable = [param for param in adapted.parameters() if param.requires_grad]
    engine, *_ = deepspeed.initialize(model=adapted, model_parameters=trainable, config=CONFIG)
    for _ in range(40):
        engine.backward(nn.functional.mse_loss(engine(inputs.to(engine.device)), targets.to(engine.device)))
        engine.step()

    print(engine.destroy(full=True))  # Without it, every weight below would be an empty tensor.
    return nn.Sequential(*(layer.merged() if isinstance(layer, LoRA) else layer for layer in adapted))


def main():
    deepspeed_clean.patch()
    deepspeed.init_distributed()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)).bfloat16()
    for number in range(1, 4):
        inputs, targets = torch.randn(2, 8, WIDTH).bfloat16()
        before = nn.functional.mse_loss(model(inputs), targets).item()
        model = edit(model, inputs, targets)
        after = nn.functional.mse_loss(model(inputs), targets).item()
        print(f"edit {number}: loss {before:.3f} -> {after:.3f}")


if __name__ == "__main__":
    main()
