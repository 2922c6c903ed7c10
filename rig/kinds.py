"""What the tests of the different kinds of engine share."""

import io

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

import deepspeed_clean

from . import measure, state
from .leaks import LARGE, left_beyond, warm_up
from .training import Setup, assert_weights, device, step, weights

WIDTH = 512


def inputs(dtype=torch.bfloat16):
    return torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(0)).to(device(), dtype)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up_proj, self.down_proj = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down_proj(self.up_proj(x).relu())


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def train_module(model, config, x):
    engine, *handles = deepspeed.initialize(model=model, config=config)
    for _ in range(2):
        loss = engine(x).float().mean()
        engine.backward(loss)
        step(engine)
    return engine, handles, loss


def assert_a_plain_engine_starts():
    for stage in (2, 3):
        run = Setup(stage).trained()
        assert run.engine.dp_world_size == dist.get_world_size()
        assert getattr(run.model.gain, "ds_zero_param_process_group", None) is None
        deepspeed_clean.release(run.engine)


def assert_released(train, *, note=None, **options):
    """`train()` returns an engine and whatever else its user holds. Returns the model and its weights."""
    deepspeed_clean.patch()
    warm_up(Setup(2))
    train()[0].destroy(full=True, **options)
    start = measure.settled()
    handles = train()
    model = handles[0].module
    trained = weights(model)

    report = handles[0].destroy(full=True, **options)

    assert left_beyond(start, trained.values(), trained.values()) <= 2
    assert_weights(model, trained)
    assert (note in str(report)) if note else (report.notes == ())
    assert_a_plain_engine_starts()
    return model, trained


def assert_plain_after(setup, *, prepare=lambda run: None, steps=2):
    """The common test for an engine that leaves a whole, plain model."""
    snapshots = []

    def train():
        model = setup.model(**LARGE)
        snapshots[:] = [state.of_model(model)]
        run = setup.start(model)
        prepare(run)
        run.train(steps)
        return run.engine, run

    model, _ = assert_released(train)
    state.assert_same(snapshots[0], state.of_model(model))
    torch.save(model, io.BytesIO())
