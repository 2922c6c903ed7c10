"""Hybrid, compiled and inference engines, and what an engine keeps open."""

import gc
import os

import deepspeed
import psutil
import pytest
import torch
from torch import nn

import deepspeed_clean

from rig import measure, state
from rig.features import need_module
from rig.kinds import Blocks, assert_plain_after, assert_released, inputs
from rig.leaks import warm_up
from rig.setups import one_and_two_ranks, over
from rig.training import Setup, assert_weights, weights


@over(*(Setup(stage, extra={"hybrid_engine": {"enabled": True}}) for stage in (2, 3)))
def test_hybrid(ranks, setup):
    assert_plain_after(setup)


@over(*(Setup(stage, extra={"flops_profiler": {"enabled": True, "profile_step": 1}}) for stage in (0, 3)))
def test_flops_profiler(ranks, setup):
    assert_plain_after(setup)


def test_a_failure_in_the_profiled_step(ranks):
    setup = Setup(2, extra={"flops_profiler": {"enabled": True, "profile_step": 1}})
    model = setup.model()
    before, linear = state.of_model(model), nn.functional.linear
    run = setup.trained(model, steps=1)
    with pytest.raises(TypeError):
        run.engine()

    deepspeed_clean.release(run.engine)

    state.assert_same(before, state.of_model(model))
    assert nn.functional.linear is linear


@over(Setup(0), Setup(2))
def test_compiled(ranks, setup):
    assert_plain_after(setup, prepare=lambda run: run.engine.compile(backend="eager"))


@over(Setup(2))
def test_a_model_that_the_user_compiled(ranks, setup):
    model = setup.model()
    before = state.of_model(model)
    run = setup.trained(torch.compile(model, backend="eager"))
    trained = weights(model)

    deepspeed_clean.release(model)

    assert "destroyed" in repr(run.engine)
    assert_weights(model, trained)
    assert all(
        name in ("_forward_hooks", "_forward_pre_hooks") or "dynamo" in name or "compile" in name
        for _, name in state.changes(before, state.of_model(model))
    )


def test_inference(ranks):
    def train():
        engine = deepspeed.init_inference(Blocks(), dtype=torch.bfloat16)
        return engine, engine(inputs())

    model, _ = assert_released(train)
    assert model(inputs()).isfinite().all()
    engine, _ = train()
    engine.destroy(full=True, weights="cpu")
    with pytest.raises(deepspeed_clean.DestroyedError):
        engine(inputs())


def test_monitor_writers_are_closed(ranks, tmp_path):
    setup = Setup(2, extra={"tensorboard": {"enabled": True, "output_path": str(tmp_path)}})
    warm_up(setup)
    resources = measure.resources()
    run = setup.trained()
    assert measure.resources()["threads"] > resources["threads"]
    monitor = run.engine.monitor

    deepspeed_clean.release(run.engine)

    assert measure.resources() == resources, monitor


@one_and_two_ranks
def test_a_pending_checkpoint_is_finished(ranks, tmp_path):
    need_module("deepspeed.runtime.checkpoint_engine.decoupled_checkpoint_engine")
    os.environ.update(CROSS_SIZE="1", CROSS_RANK="0", LOCAL_SIZE=str(ranks))  # As DeepSpeed's launcher sets them.
    writer = {"type": "python", "decoupled": True, "data_parallel": "replica"}
    run = Setup(2, extra={"checkpoint": {"writer": writer}}).trained()
    trained, writer_process = weights(run.model), run.engine.checkpoint_engine.ckpt_process.pid
    with torch.no_grad():  # Or DeepSpeed cannot send the state to its writer.
        run.engine.save_checkpoint(tmp_path, tag="last")
    assert not (tmp_path / "latest").exists()

    deepspeed_clean.release(run.engine, weights="discard")

    assert not psutil.pid_exists(writer_process)
    loaded = Setup(2).start()
    loaded.engine.load_checkpoint(tmp_path)
    assert_weights(loaded.model, trained)


def test_the_collector_is_switched_on_again(ranks):
    need_module("deepspeed.runtime.python_gc")
    run = Setup(2, extra={"disable_python_gc": True}).trained()
    assert not gc.isenabled()
    deepspeed_clean.release(run.engine)
    assert gc.isenabled()
