"""A list of things to release, and a mode for each model."""

import gc

import pytest
import torch
from torch import nn

import deepspeed_clean
from deepspeed_clean import NoWeightsError, OptionError, RankError

from rig.setups import one_and_two_ranks, two_ranks, zero2_and_zero3
from rig.training import Setup, assert_weights, batch, device, masters, weights


def several(stage, count=3):
    return [Setup(stage).trained(Setup(stage).model(seed)) for seed in range(count)]


def assert_discarded(model):
    assert not any(param.numel() for param in model.parameters())
    with pytest.raises(NoWeightsError):
        model.state_dict()


@one_and_two_ranks
def test_a_list_releases_what_is_in_it_and_no_more(ranks):
    actor, critic, other = several(3)
    trained = weights(actor.model), weights(critic.model)

    report = deepspeed_clean.release([actor.model, critic.engine, actor.engine, actor.model])

    assert_weights(actor.model, trained[0])
    assert_weights(critic.model, trained[1])
    assert str(report).count("Also released") == 1
    assert "holds no engine" in str(deepspeed_clean.release([]))
    assert other.train(1)


@pytest.mark.parametrize("everything", [False, True])
@zero2_and_zero3
@one_and_two_ranks
def test_each_model_gets_its_mode_and_the_others_auto(ranks, stage, everything):
    policy, reference, other = runs = several(stage)
    precise = masters(policy.model), masters(other.model)
    modes = {policy.model: "cpu", reference.engine: "discard", None: "discard"}

    deepspeed_clean.release(*[] if everything else [[run.engine for run in runs]], weights=modes, master=True)

    assert_weights(policy.model, precise[0], on="cpu")
    assert_weights(other.model, precise[1], on="cpu" if stage == 3 else device())
    assert_discarded(reference.model)


def test_the_same_mapping_can_be_given_again(ranks):
    policy, reference = several(3, 2)
    trained, modes = weights(policy.model), {policy.engine: "cpu", reference.engine: "discard"}
    deepspeed_clean.release(policy.engine, weights="sharded")
    for _ in range(2):
        deepspeed_clean.release(weights=modes)
        assert_weights(policy.model, trained)
        assert_discarded(reference.model)


def test_a_wrapper_stands_for_its_model(ranks):
    run = Setup(2).trained()
    deepspeed_clean.release(run.engine, weights={nn.Sequential(run.model): "discard"})
    assert_discarded(run.model)


def test_bad_input_changes_nothing(ranks):
    run, stranger = several(0, 2)
    outer = Setup(0).start(nn.Sequential(stranger.model, nn.Linear(2, 2)))
    for thing, modes, complaint in [
        (run.engine, {stranger.model: "discard"}, "not one of the models"),
        (run.engine, {run.model.embed: "discard"}, "not one of the models"),
        (run.engine, {"policy": "cpu"}, "must be models or engines"),
        (run.engine, {run.model: "gpu"}, "must be one of"),
        (run.engine, {run.model: "cpu", run.engine: "discard"}, "both 'cpu' and 'discard'"),
        ([run.engine, "critic"], "auto", "not str"),
        ([stranger.model, outer.model], {outer.model: "discard"}, "both 'discard' and 'auto'"),
    ]:
        with pytest.raises(OptionError, match=complaint):
            deepspeed_clean.release(thing, weights=modes)
    assert [each.state for each in deepspeed_clean.live_engines()] == ["running"] * 3
    assert run.train(1)


@two_ranks
def test_no_rank_discards_a_model_that_another_keeps(ranks):
    policy, reference = several(3, 2)
    trained, mode = weights(reference.model), ("cpu", "discard")[torch.distributed.get_rank()]
    with pytest.raises(RankError):
        deepspeed_clean.release(weights={reference.model: mode}, timeout=20)
    deepspeed_clean.release()
    assert_weights(reference.model, trained)
    assert policy.model(batch(on="cpu")).isfinite()


@pytest.mark.parametrize("shared", ["layer", "parameter"])
@pytest.mark.parametrize("modes", [("auto", "discard"), ("cpu", "rank0"), ("rank0", "discard")], ids="-".join)
@two_ranks
def test_what_a_dropped_model_shares_stays_with_the_kept_one(ranks, modes, shared):
    for order in (1, -1):
        policy, value = Setup(3).model(), Setup(3).model(seed=1)
        if shared == "layer":
            value.frozen = policy.frozen
        else:
            value.frozen.weight = policy.frozen.weight
        engines = [Setup(3).start(model).engine for model in (policy, value)]
        expected, is_first = weights(policy), torch.distributed.get_rank() == 0

        deepspeed_clean.release(engines[::order], weights=dict(zip(engines, modes, strict=True)), timeout=60)

        if is_first or modes[0] != "rank0":
            assert_weights(policy, expected)
            assert policy(batch(on="cpu")).isfinite()
        assert bool(value.embed.weight.numel()) == (is_first and modes[1] == "rank0")


@pytest.mark.parametrize("how", ["alone", "in a list", "as a key"])
def test_a_model_that_only_the_call_refers_to_is_not_lost(ranks, how):
    engine = Setup(3).trained().engine
    trained = weights(engine.module)

    if how == "alone":
        deepspeed_clean.release(engine.module)
    elif how == "in a list":
        deepspeed_clean.release([engine.module])
    else:
        deepspeed_clean.release(engine, weights={engine.module: "cpu"})

    gc.collect()
    assert_weights(engine.module, trained)
