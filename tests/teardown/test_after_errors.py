"""Teardown, and ZeRO-3's bookkeeping, after training went wrong."""

import gc
import io
import sys

import pytest
import torch
from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK
from deepspeed.runtime.zero.partition_parameters import GatheredParameters, ZeroParamStatus

import deepspeed_clean

from rig import measure, state
from rig.leaks import BIG_BATCH, LARGE, left_beyond, warm_up
from rig.setups import STAGES, one_and_two_ranks, over
from rig.training import Setup, assert_weights, batch, finish_gathers, step, weights

PREFETCHING = {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 5000}


def raiser(error):
    def hook(*_):
        raise error("planted")

    return hook


def fail_in_forward(run, error):
    with run.model.norm.register_forward_pre_hook(raiser(error)):
        run.engine(batch(size=BIG_BATCH))


def fail_in_backward(run, error):
    def plant(module, inputs, output):
        output.register_hook(raiser(error))

    with run.model.frozen.register_forward_hook(plant):
        run.loss = run.engine(batch(size=BIG_BATCH))
    run.engine.backward(run.loss)


def fail_in_step(run, error):
    run.engine.backward(run.engine(batch(size=BIG_BATCH)))
    with getattr(run.optimizer, "optimizer", run.optimizer).register_step_pre_hook(raiser(error)):
        step(run.engine)


def fail_before_backward(run, error):
    loss = run.engine(batch(size=BIG_BATCH))
    raiser(error)(loss)


@pytest.mark.parametrize(
    ("fail", "error", "ranks"),
    [
        (fail_in_forward, RuntimeError, 1),
        (fail_in_forward, KeyboardInterrupt, 2),
        (fail_in_backward, RuntimeError, 2),
        (fail_in_backward, KeyboardInterrupt, 1),
        (fail_in_step, RuntimeError, 1),
        (fail_before_backward, KeyboardInterrupt, 1),
    ],
)
@over(Setup(0), Setup(2), Setup(3), Setup(3, offload="both"))
@pytest.mark.sample(1)
def test_teardown_in_the_except_block(ranks, setup, fail, error):
    start = warm_up(setup)
    run = setup.trained(**LARGE)
    trained = weights(run.model)
    gc.disable()

    with pytest.raises(error, match="planted"):
        try:
            fail(run, error)
        except error:
            deepspeed_clean.release(run.engine)
            left = left_beyond(start, trained.values(), trained.values())
            raise

    assert left <= 2
    assert_weights(run.model, trained)
    assert setup.trained(run.model).loss.isfinite()


@over(Setup(2), Setup(3))
def test_the_traceback_that_a_notebook_keeps(ranks, setup):
    start = warm_up(setup)
    run = setup.trained(**LARGE)
    with pytest.raises(RuntimeError) as caught:
        fail_in_forward(run, RuntimeError)
    sys.last_value, sys.last_traceback = caught.value, caught.tb

    deepspeed_clean.release(run.engine)

    assert left_beyond(start, run.model.parameters()) <= 2


@over(*STAGES, Setup(2, offload="optimizer"))
@pytest.mark.sample(2)
def test_half_an_accumulation(ranks, setup):
    setup = Setup(setup.stage, offload=setup.offload, extra={"gradient_accumulation_steps": 4})
    start = warm_up(setup)
    run = setup.trained(steps=4, **LARGE)
    trained = weights(run.model)
    run.train(2)
    run.loss = run.engine(batch(size=BIG_BATCH))

    deepspeed_clean.release(run.engine)

    assert left_beyond(start, trained.values(), trained.values()) <= 2
    assert_weights(run.model, trained)
    with pytest.raises(deepspeed_clean.DestroyedError):
        run.loss.backward()


@over(*STAGES)
def test_a_module_that_stores_its_own_output(ranks, setup):
    deepspeed_clean.patch()
    start = warm_up(setup)
    model = setup.model(**LARGE)
    with model.register_forward_hook(lambda module, _, output: setattr(module, "last", output)):
        run = setup.trained(model)
        run.engine(batch(size=BIG_BATCH))
    trained = weights(model)

    run.engine.destroy(full=True)

    assert left_beyond(start, trained.values(), trained.values()) <= 2
    assert_weights(model, trained)
    torch.save(model, io.BytesIO())
    del model, run, trained
    assert (measure.settled() - start) / measure.MIB <= 2


@over(Setup(2), Setup(3))
def test_a_view_of_an_output_that_was_never_backpropagated(ranks, setup):
    start = warm_up(setup)
    run = setup.trained(**LARGE)
    view = run.engine(batch(size=BIG_BATCH))[None]

    deepspeed_clean.release(run.engine)

    assert left_beyond(start, run.model.parameters()) <= 2
    with pytest.raises(deepspeed_clean.DestroyedError):
        view.backward()


def test_graphs_that_are_not_the_engines_are_left_alone(ranks):
    run = Setup(2).trained()
    anchor = run.model.gain.clone().exp()
    other = torch.ones(3, requires_grad=True)
    exponential = other.exp()
    joint = run.engine(batch()) + exponential.sum()

    deepspeed_clean.release(run.engine)

    exponential.sum().backward()
    assert torch.equal(other.grad, exponential.detach())
    assert joint.isfinite()
    anchor.backward()
    assert run.model.gain.grad == anchor


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.sample(1)
def test_the_module_stack_is_balanced_after_a_failed_forward(ranks, error):
    deepspeed_clean.patch()
    run = Setup(3).trained()
    depth = len(FWD_MODULE_STACK)
    with pytest.raises(error):
        fail_in_forward(run, error)
    assert len(FWD_MODULE_STACK) == depth
    assert not any(module._parameters._in_forward for module in run.model.modules())
    assert run.train(2)


@one_and_two_ranks
@pytest.mark.parametrize("modifier_rank", [None, 0])
def test_leaving_a_block_after_a_failed_forward(ranks, modifier_rank):
    deepspeed_clean.patch()
    run = Setup(3, zero=PREFETCHING).trained(steps=3)
    trained, params = weights(run.model), list(run.model.parameters())

    with pytest.raises(ZeroDivisionError, match="planted"), GatheredParameters(params, modifier_rank=modifier_rank):
        fail_in_forward(run, ZeroDivisionError)

    assert {param.ds_status for param in params} == {ZeroParamStatus.NOT_AVAILABLE}
    run.engine.destroy(full=True)
    assert_weights(run.model, trained)


def test_without_the_patch_leaving_that_block_masks_the_error(ranks):
    run = Setup(3, zero=PREFETCHING).trained(steps=3)
    with pytest.raises((RuntimeError, AssertionError)), GatheredParameters(list(run.model.parameters())):
        fail_in_forward(run, ZeroDivisionError)


@one_and_two_ranks
def test_a_block_with_a_prefetch_in_flight(ranks):
    deepspeed_clean.patch()
    model = Setup(3).model()
    before = state.of_model(model)
    run = Setup(3, zero=PREFETCHING).trained(model, steps=3)
    trained, params = weights(model), list(model.parameters())
    run.engine(batch())
    assert ZeroParamStatus.INFLIGHT in {param.ds_status for param in params}

    with GatheredParameters(params):
        finish_gathers()
        assert_weights(model, trained)

    assert {param.ds_status for param in params} == {ZeroParamStatus.NOT_AVAILABLE}
    run.engine.destroy(full=True)
    state.assert_same(before, state.of_model(model))


@pytest.mark.gpu
@over(Setup(0), Setup(2), Setup(3), Setup(3, offload="both"))
def test_a_real_out_of_memory_error_and_a_retry(ranks, setup):
    deepspeed_clean.patch()
    warm = setup.trained(width=2048, depth=1)
    warm.engine.backward(warm.engine(batch(size=20_000)))
    warm.engine.destroy(full=True, weights="discard")
    start = warm_up(setup)
    torch.cuda.set_per_process_memory_fraction(2**31 / torch.cuda.mem_get_info()[1])
    run = setup.trained(width=2048, depth=16)
    trained = weights(run.model)

    with pytest.raises(torch.OutOfMemoryError):
        try:
            run.engine.backward(run.engine(batch(size=20_000)))
        except torch.OutOfMemoryError:
            run.engine.destroy(full=True)
            left = left_beyond(start, trained.values(), trained.values())
            assert_weights(run.model, trained)
            run = setup.start(run.model)
            run.engine.backward(run.engine(batch(size=4_000)))
            step(run.engine)
            raise

    assert left <= 2
    assert not torch.equal(weights(run.model)["layers.0.weight"], trained["layers.0.weight"])
