"""Where an engine's memory is, and who holds what stays after its teardown.

torchrun examples/where_is_memory.py OUTPUT_FOLDER
"""

import sys
from pathlib import Path

import deepspeed
import torch

import deepspeed_clean

BEST = {}
output = Path(sys.argv[1])
width = 2048 if torch.cuda.is_available() else 256

model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(12)))
config = {
    "train_micro_batch_size_per_gpu": 1,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 8 * width**2},
}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
for rows in (width, 24 * width, 4 * width):
    inputs = torch.randn(rows, width, dtype=torch.bfloat16, device=engine.device)
    engine.backward(engine(inputs).square().mean())
    engine.step()

print(deepspeed_clean.memory_report(engine))

allocator = deepspeed_clean.segments()
print(allocator)
if allocator.segments:
    (output / "segments.json").write_text(allocator.model_dump_json())
    allocator.plot(output / "segments.png")

# A mistake: ten numbers, as a view that keeps all of Adam's first moment alive.
BEST["moment"] = [state["exp_avg"][:10] for state in engine.basic_optimizer.state.values()]
print(deepspeed_clean.find_holders(BEST["moment"][0]))
print(deepspeed_clean.release(engine))
