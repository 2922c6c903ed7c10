"""What the tests of `snapshot` and `sleep` share."""

import random

import numpy as np
import torch
from torch import nn

import deepspeed_clean

from . import training

DYNAMIC = {"fp16": {"enabled": True, "initial_scale_power": 13, "loss_scale_window": 2, "hysteresis": 1}}


class Noisy(training.Net):
    """Draws from every generator, and replaces one of its buffers in each pass."""

    def __init__(self, **sizes):
        super().__init__(**sizes)
        self.dropout = nn.Dropout(0.2)
        self.register_buffer("passes", torch.zeros((), dtype=torch.int64))
        self.norm.register_forward_hook(lambda module, args, output: self.dropout(output))

    def forward(self, tokens):
        self.passes = self.passes + 1
        return super().forward(tokens) * (1 + random.random() + np.random.rand() + self.passes / 100)


def seeded_model(**sizes):
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    return Noisy(**sizes)


def start(setup, **sizes):
    return setup.start(seeded_model(**sizes))


def course(run, steps):
    """The losses, and what else the engine shows after them. The masters see what 16 bits would round away."""
    losses, engine = run.train(steps), run.engine
    has_masters = run.setup.optimizer != "none"
    weights = deepspeed_clean.iter_weights(engine, master=has_masters, device="cpu")
    counters = [getattr(engine, name) for name in ("global_steps", "global_samples", "micro_steps", "skipped_steps")]
    return losses, counters, has_masters and engine.get_lr(), [tensor.flatten().tolist() for _, tensor in weights]


def assert_rolls_back(start, before, after=5, **options):
    """From a snapshot after `before` micro-batches, training goes as in an engine that never had one."""
    alone = start()
    alone.train(before)
    expected = course(alone, after)
    deepspeed_clean.release(alone.engine, weights="discard")

    run = start()
    run.train(before)
    point = deepspeed_clean.snapshot(run.engine, **options)
    for detour in (0, 1):
        assert course(run, after) == expected
        run.train(detour)
        point.restore(all_generators=True)
        run.steps = before
    assert course(run, after) == expected
    return run, point
