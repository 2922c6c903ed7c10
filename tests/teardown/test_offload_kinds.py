"""Parked states, native pinning, and the optimizers that work in other processes or threads."""

import os
import weakref

import deepspeed
import psutil
import pytest
import torch

import deepspeed_clean

from rig import state
from rig.features import need_module
from rig.kinds import Blocks, assert_a_plain_engine_starts, inputs, train_module
from rig.leaks import LARGE, left_beyond, warm_up
from rig.setups import over
from rig.training import Setup, assert_weights, masters, step, weights


@pytest.mark.parametrize("master", [False, True])
@over(Setup(2), pytest.param(Setup(3, optimizer="native"), marks=pytest.mark.gpu))
def test_parked_states(ranks, setup, master):
    start = warm_up(setup)
    model = setup.model(**LARGE).requires_grad_(True)
    run = setup.trained(model)
    if not hasattr(run.optimizer, "offload_states"):
        pytest.skip("this release of DeepSpeed cannot park them")
    expected = (masters if master else weights)(model)
    run.engine.offload_states(non_blocking=True)

    deepspeed_clean.release(run.engine, master=master)

    assert left_beyond(start, expected.values(), expected.values()) <= 2
    assert_weights(model, expected)


@pytest.mark.parametrize("mode", ["cpu", "sharded"])
@pytest.mark.parametrize("master", [False, True])
def test_deepspeeds_own_pinned_allocator(ranks, mode, master):
    need_module("deepspeed.utils.pin_memory")
    os.environ["DS_PIN_MEMORY_BACKEND"] = "native"
    run = Setup(3, offload="both").trained(**LARGE)
    expected = (masters if master else weights)(run.model)
    pins = deepspeed.utils.pin_memory.get_native_pinned_memory()
    assert pins._ranges

    deepspeed_clean.release(run.engine, weights=mode, master=master)

    assert not pins._ranges
    deepspeed_clean.release(run.model)
    assert_weights(run.model, expected)


def zenflow(stage, overlap):
    options = {"topk_ratio": 0.2, "select_strategy": "step", "select_interval": 2, "update_interval": 2}
    zero = {"zenflow": {**options, "overlap_step": overlap, "full_warm_up_rounds": 0}, "reduce_bucket_size": 10**7}
    return Setup(stage, offload="optimizer", optimizer="native", zero=zero)


@pytest.mark.parametrize("patched", [False, True])
@over(zenflow(2, False), zenflow(2, True), zenflow(3, False))
@pytest.mark.sample(1, "size1-True")
def test_zenflow(ranks, setup, patched):
    if patched:
        deepspeed_clean.patch()
    cores, threads, model = os.sched_getaffinity(0), os.environ["OMP_NUM_THREADS"], Blocks()
    before = state.of_model(model)
    engine, *_ = deepspeed.initialize(model=model, config=setup.config())
    for _ in range(4):
        engine.backward(engine(inputs()).float().square().mean())
        step(engine)
    worker = getattr(engine.optimizer, "process", None)
    assert (worker is not None) == setup.zero["zenflow"]["overlap_step"]
    with torch.no_grad():
        output = engine(inputs())
    optimizer = weakref.ref(engine.optimizer.optimizer.param_groups[0]["params"][0]) if setup.stage == 2 else None

    deepspeed_clean.release(engine, weights="device")

    assert torch.allclose(model(inputs()), output, atol=0.05, rtol=0.05)
    assert all(param.is_contiguous() for param in model.parameters())
    state.assert_same(before, state.of_model(model))
    assert optimizer is None or optimizer() is None
    assert worker is None or not psutil.pid_exists(worker.pid)
    assert os.sched_getaffinity(0) == cores or not patched
    assert os.environ["OMP_NUM_THREADS"] == threads or not patched
    assert_a_plain_engine_starts()


def test_zenflows_transposed_shards_reach_no_other_engine(ranks):
    deepspeed_clean.patch()
    model = Blocks().bfloat16()
    original = weights(model)
    engine, *_ = deepspeed.initialize(model=model, config=zenflow(3, False).config())

    engine.destroy(full=True, weights="sharded")

    with pytest.raises(deepspeed_clean.NoWeightsError, match="ZenFlow"):
        Setup(3).start(model)
    deepspeed_clean.release(model)
    assert_weights(model, original)


@pytest.mark.gpu
def test_superoffload(ranks):
    need_module("deepspeed.runtime.superoffload")
    deepspeed_clean.patch()
    offload = {"device": "cpu", "pin_memory": True, "super_offload": True, "cpuadam_cores_perc": 0.5}
    setup = Setup(3, optimizer="native", zero={"offload_optimizer": offload})
    cores, model = os.sched_getaffinity(0), Blocks()
    before = state.of_model(model)
    engine, *_ = train_module(model, setup.config(), inputs())
    worker, trained = engine.optimizer.superoffload_cpu_optimizer.cpuadam_process.pid, weights(model)
    assert os.sched_getaffinity(0) < cores

    report = engine.destroy(full=True)

    assert report.survivors == ()
    assert not psutil.pid_exists(worker)
    assert os.sched_getaffinity(0) == cores
    assert_weights(model, trained)
    state.assert_same(before, state.of_model(model))
    assert_a_plain_engine_starts()


@pytest.mark.gpu
def test_reflow(ranks):
    setup = Setup(3, offload="optimizer", optimizer="native", zero={"reflow": {}})
    cores, model = os.sched_getaffinity(0), Blocks()
    before = state.of_model(model)
    twin = train_module(Blocks(), setup.config(), inputs())[0]
    with torch.no_grad():
        twin(inputs())  # It waits for the updates that are under way.
    expected = weights(twin.module)
    deepspeed_clean.release(twin)
    engine, *_ = train_module(model, setup.config(), inputs())

    report = deepspeed_clean.release(engine)

    assert report.survivors == ()
    assert_weights(model, expected)
    assert os.sched_getaffinity(0) == cores
    state.assert_same(before, state.of_model(model))
