"""Training loops with a planted cause of growth."""

import warnings

import torch

import deepspeed_clean

from .measure import MIB
from .training import batch, device, step


def block(nbytes=MIB):
    return torch.ones(nbytes, dtype=torch.uint8, device=device())


def fixed(number):
    return 256


def varying(number):
    """Batch sizes from 4 to about 1,000, the same on every rank."""
    spread = torch.randn((), generator=torch.Generator().manual_seed(number))
    return int((100 * spread.exp()).clamp(4, 1000))


def train(engine, steps=60, *, size=fixed, after_forward=None, after_step=None):
    """Returns the losses."""
    losses = []
    for number in range(steps * engine.gradient_accumulation_steps()):
        loss = engine(batch(number, size(number)))
        if after_forward:
            after_forward(loss)
        engine.backward(loss)
        step(engine)
        losses.append(loss.item())
        if after_step:
            after_step(number)
    return losses


def watched(engine, *args, remedy=False, **kwargs):
    """The report of such a loop, and the warnings that the package gave during it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with deepspeed_clean.watch(engine, remedy=remedy) as watch:
            train(engine, *args, **kwargs)
    report = watch.report()
    print(report)
    assert not any("failed" in note for note in report.notes)
    return report, [str(each.message) for each in caught if each.category is deepspeed_clean.DeepSpeedCleanWarning]


class Cycle:
    def __init__(self, tensor):
        self.tensor, self.me = tensor, self
