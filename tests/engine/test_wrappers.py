"""What `patch()` and `watch()` put around DeepSpeed's methods does not show."""

import warnings

import deepspeed
import pytest
import torch
from torch import nn

import deepspeed_clean

from rig.setups import over
from rig.training import Setup, device

NAMES = ("method", "original", "engine", "wrapper", "owner", "args", "kwargs", "loss", "trainer")


class Echo(nn.Linear):
    def forward(self, x, **keywords):
        self.keywords = keywords
        return super().forward(x).sum()


@over(Setup(2), Setup(3))
def test_any_keyword_reaches_the_model(ranks, setup):
    deepspeed_clean.patch()
    engine = deepspeed.initialize(model=Echo(8, 8), config=setup.config())[0]
    with deepspeed_clean.watch(engine):
        loss = engine(torch.ones(8, dtype=setup.dtype, device=device()), **dict.fromkeys(NAMES, 1))
        engine.backward(loss=loss)
    assert engine.module.keywords == dict.fromkeys(NAMES, 1)


def test_a_refused_destroy_leaves_the_watch_running(ranks):
    deepspeed_clean.patch()
    run = Setup(2).start()
    watch = deepspeed_clean.watch(run.engine)
    with pytest.raises(deepspeed_clean.OptionError):
        run.engine.destroy(full=True, weights="gpu")
    run.train(2)
    assert watch.report().steps == 2


def break_the_findings():
    def fail(self):
        raise KeyError("planted")

    deepspeed_clean.watching.diagnosis.Diagnosis.findings = fail


def break_the_display():
    warnings.simplefilter("always")
    warnings.showwarning = lambda *args, **kwargs: 1 / 0


def make_warnings_raise():
    warnings.simplefilter("error", deepspeed_clean.DeepSpeedCleanWarning)


@pytest.mark.parametrize("fault", [break_the_findings, break_the_display, make_warnings_raise])
def test_a_fault_in_the_warning_does_not_end_the_training(ranks, fault):
    run, kept = Setup(2).start(), []
    with deepspeed_clean.watch(run.engine) as watch:
        fault()
        for _ in range(60):
            run.train(1)
            kept.append(torch.ones(2**18, device=device()))
    assert watch._has_warned and run.engine.global_steps == 60
