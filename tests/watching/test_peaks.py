"""`watch` says in which phase the peak of a step falls, and what it consists of."""

import logging

import pytest
import torch
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload

import deepspeed_clean
from deepspeed_clean._compat import pytorch
from deepspeed_clean.watching.evidence import peaks

from rig import branches, measure, state
from rig.faults import raising
from rig.leaks import LARGE
from rig.measure import MIB
from rig.ranks import HAS_GPU
from rig.setups import over, two_ranks
from rig.training import Setup, batch, device, step


def watched(engine, inputs, steps=4):
    if HAS_GPU:
        torch.cuda.reset_peak_memory_stats()
    with deepspeed_clean.watch(engine) as watch:
        for _ in range(steps):
            engine.backward(engine(inputs))
            step(engine)
    return watch


@two_ranks
def test_weights_that_zero3_keeps_whole_in_backward(ranks):
    for patched in (False, True):
        deepspeed_clean.patch() if patched else None
        model = branches.Branches(True, False, 2, width=512)
        engine = branches.SETUP.start(model).engine
        report = watched(engine, torch.ones(4, 512, device=device(), dtype=torch.bfloat16)).report(merge_ranks=True)
        assert [peak.rank for peak in report.peaks] == [0, 1]
        gathered, allowed = (each["gathered_parameters"] for each in (report.peaks[0].roles, report.peaks[0].allowed))
        assert ("keeps more weights whole than it should" in str(report)) == (gathered > allowed) == (not patched)
        if not patched:  # The model counts them by itself.
            assert report.peaks[0].phase == "backward" and gathered == pytest.approx(2 * max(model.whole), rel=0.15)
        deepspeed_clean.release(engine, weights="discard")


@over(Setup(0, "fp32"), Setup(2, "fp32"), Setup(3, "fp32"))
@pytest.mark.sample(1)
def test_activations_of_a_large_batch_and_optimizer_state_of_a_small_one(ranks, setup):
    run = setup.trained(**LARGE)
    (small,) = watched(run.engine, batch()).report().peaks
    roles = deepspeed_clean.memory_report(run.engine).roles
    assert small.roles["optimizer_state"] == pytest.approx(roles["optimizer_state"], abs=999)
    assert max(small.roles, key=small.roles.get) == "optimizer_state"

    before, tokens = measure.live(), batch(size=3072)
    loss = run.engine(tokens)
    activations = measure.live() - before
    run.engine.backward(loss)
    step(run.engine)
    (large,) = watched(run.engine, tokens).report().peaks
    assert large.phase in ("forward", "backward") and activations > 64 * MIB
    assert 0.8 * activations < large.nbytes - sum(large.roles.values()) < 2 * activations + 64 * MIB * HAS_GPU


@over(Setup(2), Setup(3))
def test_it_changes_no_bit_and_leaves_no_hook(ranks, setup):
    expected, run = setup.start().train(5), setup.start()
    with deepspeed_clean.watch(run.engine) as watch:
        losses = run.train(1)
        during = len(run.model.gain._post_accumulate_grad_hooks)
        assert not watch.report().peaks
        losses += run.train(4)
        assert len(run.model.gain._post_accumulate_grad_hooks) == during - 1
    assert losses == expected and not run.engine.basic_optimizer._optimizer_step_post_hooks


def test_a_teardown_in_the_middle_of_it_leaves_a_plain_model(ranks):
    plain = state.of_model(model := Setup(3).model())
    run = Setup(3).start(model)
    watch = deepspeed_clean.watch(run.engine)
    run.train(1)
    deepspeed_clean.release(run.engine)
    assert state.of_model(run.model) == plain and watch.report().steps == 1


def test_two_watches_that_end_in_any_order_leave_no_wrapper(ranks):
    runs, before = [Setup(3).start() for _ in range(2)], dict(vars(DeepSpeedZeRoOffload))
    watches = [deepspeed_clean.watch(run.engine) for run in runs]
    for _ in range(4):
        for run in runs:
            run.train(1)
    assert all(watch.report().peaks for watch in watches) and dict(vars(DeepSpeedZeRoOffload)) == before


def test_a_fault_in_a_probe_stops_only_the_watch(ranks):
    run, level = Setup(3).start(), peaks.Peaks._level
    peaks.Peaks._level = lambda self: 1 / 0 if pytorch.is_backward_running() else level(self)
    with deepspeed_clean.watch(run.engine) as watch:
        assert len(run.train(4)) == 4
    assert "ZeroDivisionError" in watch.report().notes[0]


def test_an_out_of_memory_error_in_the_first_step_is_explained_by_role(ranks):
    run, said = Setup(2).start(**LARGE), []
    logging.getLogger("deepspeed_clean").addFilter(lambda record: said.append(record.getMessage()))
    run.model.norm.register_forward_pre_hook(raising(MemoryError))
    with pytest.raises(MemoryError), deepspeed_clean.watch(run.engine):
        run.train(1)
    assert "in forward, at step 1" in said[0] and "master_weights 7.8 MiB" in said[0]
