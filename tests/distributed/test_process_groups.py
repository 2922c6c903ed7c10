"""The process groups that DeepSpeed makes for a model go with it, and those of a dead world do no harm."""

import gc

import deepspeed
import pytest
import torch.distributed as dist

import deepspeed_clean
from deepspeed_clean import DoesNotFitError, RankError

from rig import measure
from rig.faults import within
from rig.features import need_module
from rig.parallel import PIPELINES, train_autotp, train_hpz, train_mixture, train_pipeline
from rig.ranks import from_all, join_again
from rig.setups import one_and_two_ranks, over, two_ranks
from rig.training import Setup, assert_weights, weights

KINDS = {
    "autotp": train_autotp,
    "hpz": train_hpz,
    "moe": lambda: train_mixture(ep_size=2),
    "pipeline": lambda: train_pipeline(PIPELINES[1]),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def resources_after_a_plain_engine():
    deepspeed_clean.release(Setup(3).trained(steps=1).engine)
    deepspeed_clean.release(Setup(2).trained(steps=1).engine)
    return measure.resources()


@two_ranks
@each_kind
@pytest.mark.sample(1)
def test_twenty_engines_leave_no_groups_descriptors_or_threads(ranks, kind):
    deepspeed_clean.patch()
    groups = resources_after_a_plain_engine()["groups"]
    levels = []
    for trial in range(20):
        KINDS[kind]()[0].destroy(full=True, weights="discard" if trial % 2 else "cpu")
        levels.append(measure.resources())
    assert [level["groups"] for level in levels[1::2]] == [groups] * 10
    # The first trials start what a process needs once, such as NCCL's connections for `send`.
    assert all(levels[-1][name] <= levels[1][name] for name in levels[1]), levels


@two_ranks
@each_kind
def test_the_groups_of_engines_that_are_only_dropped_do_not_pile_up(ranks, kind):
    deepspeed_clean.patch()
    start, levels = resources_after_a_plain_engine()["groups"], []
    for _ in range(4):
        KINDS[kind]()
        levels.append(measure.resources()["groups"])
    assert levels[-1] <= levels[1]

    deepspeed_clean.release(KINDS[kind]()[0], weights="discard")
    assert measure.resources()["groups"] == start


@two_ranks
@each_kind
def test_groups_that_another_engine_uses_stay(ranks, kind):
    deepspeed_clean.patch()
    first, second = KINDS[kind](), KINDS[kind]()
    deepspeed_clean.release(first[0], weights="discard")
    assert second[-1]().isfinite()


@two_ranks
def test_a_rank_does_not_destroy_groups_alone(ranks):
    start = resources_after_a_plain_engine()["groups"]
    engine = KINDS["pipeline"]()[0]
    made = measure.resources()["groups"]
    for rank in range(ranks):
        if rank == dist.get_rank():
            with within(0.5):
                assert "Process groups stay" in str(deepspeed_clean.release(engine, timeout=0.5))
            assert measure.resources()["groups"] == made
        from_all()

    assert resources_after_a_plain_engine()["groups"] == start


@two_ranks
def test_no_stage_of_a_pipeline_discards_while_another_keeps_its_layers(ranks):
    engine = KINDS["pipeline"]()[0]
    model, trained = engine.module, weights(engine.module)
    if dist.get_rank() == 1:
        with pytest.raises(RankError, match="Rank 0 has just called it with weights='cpu'"):
            deepspeed_clean.release(engine, weights="discard")
    deepspeed_clean.release(engine, weights="cpu")
    assert_weights(model, trained)


@two_ranks
@pytest.mark.parametrize("keep_first", [False, True])
def test_a_second_hpz_model(ranks, keep_first):
    deepspeed_clean.patch()
    setup = Setup(3, zero_init=True, zero={"zero_hpz_partition_size": 2})
    first = setup.start()
    losses = first.train(2)
    if not keep_first:
        del first
        gc.collect()
    assert setup.start().train(2) == losses


@one_and_two_ranks
@over(Setup(2), Setup(3, zero_init=True))
def test_a_new_engine_after_destroy_process_group(ranks, setup):
    deepspeed_clean.patch()
    losses = []
    for _ in range(2):
        run = setup.start()
        losses.append(run.train(2))
        run.engine.destroy(full=True)
        dist.destroy_process_group()
        join_again()
    assert losses[0] == losses[1]


@one_and_two_ranks
def test_a_sharded_model_starts_on_new_process_groups(ranks):
    deepspeed_clean.patch()
    losses = []
    for has_new_world in (False, True):
        run = Setup(3).trained()
        run.engine.destroy(full=True, weights="sharded")
        if has_new_world:
            dist.destroy_process_group()
            join_again()
        losses.append(Setup(3).start(run.model).train(2))
        deepspeed_clean.release(run.model)
    assert losses[0] == losses[1]


@pytest.mark.parametrize("ranks", [4])
def test_mics_replicas_decide_together(ranks):
    need_module("deepspeed.runtime.zero.mics")
    setup = Setup(3, zero={"mics_shard_size": 2})
    with deepspeed.zero.MiCS_Init(config_dict_or_path=setup.config()):
        model = setup.model()
    engine = setup.start(model).engine
    expected = weights(model)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(DoesNotFitError):
        if dist.get_rank() == 3:
            patch.setattr("deepspeed_clean.memory.available.host_limits", lambda *_: {"host memory": -(10**9)})
        deepspeed_clean.release(engine, weights="cpu", timeout=60)
    deepspeed_clean.release(engine, weights="rank0", timeout=60)

    if dist.get_rank() == 0:
        assert_weights(model, expected)
