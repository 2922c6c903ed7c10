"""Pipeline, expert and tensor parallelism, and hpZ. After each, a plain engine starts."""

import copy
import functools
import gc
import weakref

import pytest

import deepspeed_clean

from rig import measure
from rig.kinds import WIDTH, assert_plain_after, assert_released, inputs
from rig.leaks import warm_up
from rig.parallel import PIPELINES, train_autotp, train_mixture, train_pipeline
from rig.setups import one_and_two_ranks, over, two_ranks
from rig.training import Setup, assert_weights, masters


@one_and_two_ranks
@over(*PIPELINES)
def test_pipeline(ranks, setup):
    note = "pipeline parallelism" if ranks > 1 else None
    model, trained = assert_released(lambda: train_pipeline(setup), note=note)
    assert_weights(copy.deepcopy(model), trained)
    resources = measure.resources()

    engine, _, loss, _ = train_pipeline(setup, model)
    assert loss.isfinite()
    assert measure.resources()["groups"] > resources["groups"]
    if ranks > 1:
        with pytest.raises(deepspeed_clean.OptionError, match="would lose what pipeline"):
            engine.destroy(full=True, weights="rank0")
    engine.destroy(full=True, master=True)

    assert measure.resources() == resources


def test_a_dropped_pipeline_engine_is_collected(ranks):
    deepspeed_clean.patch()
    optimizer = weakref.ref(train_pipeline(PIPELINES[1])[0].optimizer)
    gc.collect()
    assert optimizer() is None


@pytest.mark.parametrize(("ranks", "ep_size"), [(1, 1), (2, 1), (2, 2)])
def test_mixture_of_experts(ranks, ep_size):
    train = functools.partial(train_mixture, ep_size)
    model, trained = assert_released(train, note="expert parallelism" if ep_size > 1 else None)

    assert all(
        vars(param).keys() == {"allreduce", "group_name"} for param in model.experts.deepspeed_moe.experts.parameters()
    )
    if ep_size == 1:
        assert_weights(copy.deepcopy(model), trained)
    assert model(inputs()).isfinite()
    engine, *_ = train(model)
    expected = masters(model)
    engine.destroy(full=True, master=True)
    assert_weights(model, expected)


@two_ranks
def test_autotp(ranks):
    model, _ = assert_released(train_autotp, note="tensor parallelism")

    assert model.layers[0].up_proj.weight.shape == (2 * WIDTH, WIDTH)
    assert model(inputs()).isfinite().all()


@two_ranks
def test_hpz(ranks):
    warm_up(Setup(3))
    groups = measure.resources()["groups"]
    assert_plain_after(Setup(3, zero={"zero_hpz_partition_size": 2}))
    assert measure.resources()["groups"] == groups
