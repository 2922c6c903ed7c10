"""A step can fail while a model sleeps. A GPU cannot read what is asleep in a file."""

import functools

import pytest
import torch

import deepspeed_clean
from deepspeed_clean import StepFailedError, recoverable
from deepspeed_clean.memory import extents

from rig import training
from rig.failing_steps import on_ranks, one_step, start, state_of, undisturbed
from rig.ranks import from_all
from rig.setups import STAGES, over, two_ranks, zero2_and_zero3
from rig.sleeping import folders, join_with_new_addresses
from rig.training import Setup


@pytest.fixture(autouse=True)
def joining():
    return join_with_new_addresses


def assert_goes_on(make):
    expected, run, losses = undisturbed(make, len(folders())), make(), []
    for folder in folders():
        with pytest.raises(StepFailedError, match="planted"), recoverable(run.engine, timeout=20):
            run.engine.backward(run.engine(training.batch()))
            assert deepspeed_clean.sleep(run.engine, folder=folder).moved_bytes
            from_all()
            on_ranks(1)()
        deepspeed_clean.wake(run.engine)
        losses.append(one_step(run))
    assert (losses, state_of(run)) == expected


@two_ranks
@over(*STAGES, Setup(3, "fp16", offload="optimizer"))
def test_an_engine_that_sleeps_when_its_step_fails_goes_on_once_it_is_woken(ranks, setup):
    assert_goes_on(functools.partial(start, setup))


@pytest.mark.gpu
@two_ranks
@zero2_and_zero3
def test_so_does_one_that_keeps_its_addresses(ranks, stage, monkeypatch):
    monkeypatch.delenv(extents.SWITCH)
    assert_goes_on(functools.partial(start, Setup(stage), width=3400, depth=2))


@two_ranks
@pytest.mark.parametrize("stage", [0, 3])
def test_a_teacher_that_wakes_only_to_run_gets_its_buffers_back(ranks, stage):
    run, teacher = start(Setup(2)), start(Setup(stage, optimizer="none"))

    @torch.no_grad()
    def teach():
        torch.manual_seed(0)
        return teacher.engine(training.batch()).item(), teacher.model.mean.item(), teacher.model.passes.item()

    for folder in folders():
        teach()
        deepspeed_clean.sleep(teacher.engine, folder=folder)
        with pytest.raises(StepFailedError, match="planted"), recoverable([run.engine, teacher.engine], timeout=20):
            deepspeed_clean.wake(teacher.engine)
            expected = teach()
            deepspeed_clean.sleep(teacher.engine, folder=folder)
            from_all()
            on_ranks(1)()
        deepspeed_clean.wake(teacher.engine)
        assert teach() == expected
