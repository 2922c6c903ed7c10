"""`release()` with no argument."""

import gc
import os
import time
import weakref
from contextlib import nullcontext
from datetime import timedelta

import pytest
import torch.distributed as dist

import deepspeed_clean
from deepspeed_clean import DeepSpeedCleanWarning, OptionError, TeardownError

from rig import faults, stores
from rig import ranks as runner
from rig.leaks import LARGE, left_beyond, mib_per_run, warm_up
from rig.setups import one_and_two_ranks, two_ranks
from rig.training import Setup, assert_weights, batch, masters, weights

patched_or_not = pytest.mark.parametrize("patched", [False, True])


@patched_or_not
@one_and_two_ranks
def test_every_engine_ends_and_every_model_is_whole(ranks, patched):
    if patched:
        deepspeed_clean.patch()
    setups = [Setup(3), Setup(0, "fp32"), Setup(2), Setup(3, optimizer="none"), Setup(3, zero_init=True), Setup(1)]
    runs = [setup.trained(setup.model(seed)) for seed, setup in enumerate(setups)]
    trained = [weights(run.model) for run in runs]
    runs[2].engine.destroy()

    report = deepspeed_clean.release()

    assert str(report).count("Also released a ZeRO") == len(runs) - 1
    for run, expected in zip(runs, trained, strict=True):
        assert "destroyed" in repr(run.engine)
        assert_weights(run.model, expected)
    assert "holds no engine" in str(deepspeed_clean.release())


@pytest.mark.parametrize("stage", [2, 3])
def test_engines_that_nobody_can_reach_are_freed(ranks, stage):
    def run(release=True):
        Setup(stage).trained(**LARGE)
        if release:
            deepspeed_clean.release()
        return None, []

    assert mib_per_run(run) < 1
    assert mib_per_run(lambda: run(release=False), runs=1) > 10


@patched_or_not
@two_ranks
def test_the_order_is_the_same_whatever_each_ranks_heap_is_like(ranks, patched):
    """Engines of one shape, in another order, would mix their master weights unnoticed."""
    if patched:
        deepspeed_clean.patch()
    gc.disable()
    runs = []
    for seed in range(4):
        runs.append(Setup(2).trained(Setup(2).model(seed)))
        gc.collect((0, 2)[(dist.get_rank() + seed) % 2])
    precise = [masters(run.model) for run in runs]

    deepspeed_clean.release(master=True)

    for run, expected in zip(runs, precise, strict=True):
        assert_weights(run.model, expected)


@two_ranks
def test_master_weights_are_never_joined_in_an_unknown_order(ranks):
    """Older releases of DeepSpeed register no hook at stage 1, and hooks are what shows an engine's age."""
    runs = [Setup(1).trained(Setup(1).model(seed)) for seed in range(2)]
    precise = [masters(run.model) for run in runs]
    try:
        deepspeed_clean.release(master=True)
    except OptionError as error:
        assert "Pass a list" in str(error)
        deepspeed_clean.release([run.engine for run in runs], master=True)
    for run, expected in zip(runs, precise, strict=True):
        assert_weights(run.model, expected)


def test_a_model_that_was_released_before_is_not_discarded(ranks):
    kept, sharded, last = (Setup(3).trained() for _ in range(3))
    trained = weights(kept.model), weights(sharded.model)
    deepspeed_clean.release(kept.model)
    deepspeed_clean.release(sharded.model, weights="sharded")

    deepspeed_clean.release(weights="discard")

    assert not any(param.numel() for param in last.model.parameters())
    deepspeed_clean.release(sharded.model)
    assert_weights(kept.model, trained[0])
    assert_weights(sharded.model, trained[1])


def test_a_model_that_only_its_engine_knows_is_kept(ranks):
    engine = Setup(3).trained().engine
    trained = weights(engine.module)
    deepspeed_clean.release()
    gc.collect()
    assert_weights(engine.module, trained)


def test_it_keeps_no_model_alive(ranks):
    run = Setup(3).trained()
    loss, model = run.loss, weakref.ref(run.model)
    deepspeed_clean.release()
    del run
    gc.collect()
    assert model() is None and loss.isfinite()


@two_ranks
@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_after_a_fault_in_the_second_engine_another_call_finishes(ranks, error):
    runs = [Setup(3).trained(Setup(3).model(seed)) for seed in range(4)]
    trained = [weights(run.model) for run in runs]

    with faults.at_all_gather(0, None) as calls:
        deepspeed_clean.release(runs[0].model)

    with pytest.raises((error, TeardownError)), faults.at_all_gather(len(calls) + 1, faults.raising(error)):
        deepspeed_clean.release(timeout=20)
    assert [each.state for each in deepspeed_clean.live_engines()] == ["releasing", "running"]
    deepspeed_clean.release(timeout=20)

    for run, expected in zip(runs, trained, strict=True):
        assert_weights(run.model, expected)


@two_ranks
def test_the_ranks_can_meet_again_after_a_tool_has_destroyed_their_group(ranks):
    """Rank 0's store outlives each world, with the old addresses in it, and rank 1 always comes back first."""
    port = runner.from_all(stores.reserve_port())[0]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, **stores.NO_LOOKUPS)
    runner.from_all()
    dist.destroy_process_group()
    left = []
    for mode in ("discard", "auto", "discard"):
        dist.init_process_group(runner.BACKEND, timeout=timedelta(seconds=20))
        run = Setup(3).trained()
        trained = weights(run.model)
        for model, expected in left:
            deepspeed_clean.release(model)
            assert_weights(model, expected)
        dist.destroy_process_group()
        time.sleep(0.5 * (os.environ["RANK"] == "0"))
        with pytest.warns(DeepSpeedCleanWarning, match="stay sharded") if mode == "auto" else nullcontext():
            deepspeed_clean.release(weights=mode)
        left = [(run.model, trained)] if mode == "auto" else []


@pytest.mark.parametrize("given", ["model", "nothing"])
@pytest.mark.parametrize("stage", [2, 3])
@two_ranks
def test_an_optimizer_that_outlived_its_engine_goes_too(ranks, stage, given):
    """On older releases of DeepSpeed the engine is collected here."""
    start = warm_up(Setup(stage), master=True)
    model = Setup(stage).trained(**LARGE).model
    precise = masters(model)
    assert [each.stage for each in deepspeed_clean.live_engines()] == [stage]

    deepspeed_clean.release(*[model] * (given == "model"), master=True)

    assert_weights(model, precise)
    assert left_beyond(start, precise.values(), precise.values()) <= 2
    assert not deepspeed_clean.live_engines()
    model(batch(on=next(model.parameters()).device)).backward()
    assert model.gain.grad is not None
