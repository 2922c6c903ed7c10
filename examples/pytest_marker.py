"""Tests that train with DeepSpeed, and clean up after themselves.

torchrun -m pytest examples/pytest_marker.py
"""

import deepspeed
import pytest
import torch


@pytest.mark.deepspeed_clean
@pytest.mark.parametrize("stage", [2, 3])
def test_the_loss_falls(stage):
    model = torch.nn.Linear(1024, 1024)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**7}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    inputs = torch.ones(1, 1024, device=engine.device) / 32

    before = engine(inputs).square().mean()
    engine.backward(before)
    engine.step()

    assert engine(inputs).square().mean() < before
