"""`scope()` releases the engines made inside it."""

import gc
import warnings
import weakref

import deepspeed
import pytest
import torch.distributed as dist

import deepspeed_clean

from rig.leaks import LARGE, left_beyond, warm_up
from rig.setups import one_and_two_ranks, over, two_ranks
from rig.training import Setup, assert_weights, weights


@one_and_two_ranks
def test_it_releases_engines_that_the_user_never_sees(ranks):
    warm_up(Setup(2))  # It may use another process group, whose first use makes NCCL take host memory.
    start = warm_up(Setup(3))
    original_destroy = deepspeed.DeepSpeedEngine.destroy
    models = [Setup(0).model(**LARGE) for _ in range(2)]

    with deepspeed_clean.scope() as reports:
        for stage, model in zip((2, 3), models, strict=True):
            Setup(stage).trained(model)
        trained = [weights(model) for model in models]

    assert [report.stage for report in reports] == [2, 3]
    assert left_beyond(start, *(each.values() for each in trained * 2)) <= 2
    for model, expected in zip(models, trained, strict=True):
        assert_weights(model, expected)
    assert deepspeed.DeepSpeedEngine.destroy is original_destroy


def test_it_leaves_other_engines_and_the_users_patch(ranks):
    outside = Setup(3).trained()
    with deepspeed_clean.scope(weights="discard") as outer:
        first = Setup(1).trained()
        with deepspeed_clean.scope() as inner:
            deepspeed_clean.patch()
            second = Setup(2).trained()
        assert first.train(1)
        assert second.model.gain.isfinite()

    assert [(report.stage, report.weights) for report in (*inner, *outer)] == [(2, "device"), (1, "discard")]
    assert outside.train(1)
    assert outside.engine.destroy(full=True).stage == 3


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@over(Setup(2), Setup(3))
def test_an_exception_passes_through_and_the_engine_is_released(ranks, setup, error):
    start = warm_up(setup)
    with pytest.raises(error, match="planted"), deepspeed_clean.scope():
        run = setup.trained(**LARGE)
        trained = weights(run.model)
        raise error("planted")
    assert left_beyond(start, trained.values(), trained.values()) <= 2
    assert_weights(run.model, trained)


@two_ranks
def test_an_exception_on_one_of_two_ranks_hangs_neither(ranks):
    expected = ValueError if dist.get_rank() == 0 else deepspeed_clean.RankError
    with (
        pytest.warns(deepspeed_clean.DeepSpeedCleanWarning, match="stay sharded"),
        pytest.raises(expected),
        deepspeed_clean.scope(timeout=0.5),
    ):
        run = Setup(3).trained()
        trained = weights(run.model)
        if dist.get_rank() == 0:
            raise ValueError
    dist.barrier()

    assert "destroyed" in repr(run.engine)
    deepspeed_clean.release(run.model)
    assert_weights(run.model, trained)


@two_ranks
def test_a_warning_that_is_set_to_raise_hides_no_error_and_spares_no_engine(ranks):
    warnings.simplefilter("error", deepspeed_clean.DeepSpeedCleanWarning)
    with pytest.raises(ValueError, match="planted"), deepspeed_clean.scope():
        runs = Setup(3).trained(), Setup(3).trained()
        raise ValueError("planted")
    assert all("destroyed" in repr(run.engine) for run in runs)


def test_a_bad_option_is_refused_before_the_block_runs():
    with pytest.raises(deepspeed_clean.OptionError, match="weights must be"), deepspeed_clean.scope(weights="disk"):
        pytest.fail("the block ran")


def test_it_does_not_hold_what_was_released_inside_it(ranks):
    with deepspeed_clean.scope():
        with deepspeed_clean.scope():
            model = weakref.ref(Setup(2).trained().model)
        gc.collect()
        assert model() is None
