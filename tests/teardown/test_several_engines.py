"""Destroying one engine never disturbs another."""

import warnings

import deepspeed
import pytest
import torch

import deepspeed_clean
from deepspeed_clean import DeepSpeedCleanWarning, DestroyedError, NoWeightsError

from rig import state
from rig.leaks import LARGE, left_beyond, warm_up
from rig.setups import one_and_two_ranks, over
from rig.training import Setup, assert_weights, masters, weights

PAIRS = [(Setup(a), Setup(b)) for a, b in ((0, 2), (2, 2), (2, 3), (3, 2), (3, 3))]


@one_and_two_ranks
@pytest.mark.parametrize(("first", "second"), PAIRS, ids=str)
def test_on_another_model(ranks, first, second):
    deepspeed_clean.patch()
    results = []
    for destroy in (False, True):
        gone, survivor = first.trained(), second.trained(second.model(seed=1))
        if destroy:
            gone.engine.destroy(full=True)
        results.append(survivor.train(3))
    assert results[0] == results[1]


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("destroyed", [0, 1], ids=["the older", "the newer"])
@pytest.mark.parametrize("layer", ["frozen", "norm"])
@over(Setup(0, "fp32"), Setup(2), Setup(3))
def test_on_shared_layers(ranks, setup, layer, destroyed, patched):
    if patched:
        deepspeed_clean.patch()
    alone = setup.trained(setup.model(seed=1 - destroyed), steps=0)
    models = [setup.model(seed=seed) for seed in (0, 1)]
    setattr(models[destroyed], layer, getattr(models[1 - destroyed], layer))
    if setup.stage == 3:  # ZeRO-3 does not cast a model that has partitioned parameters.
        models = [model.to(setup.dtype) for model in models]
    runs = [setup.start(model) for model in models]
    own = weights(models[destroyed])["layers.0.weight"]

    report = deepspeed_clean.release(runs[destroyed].engine)

    assert "left to another engine" in str(report)
    assert torch.equal(models[destroyed].layers[0].weight.cpu(), own)
    survivor = runs[1 - destroyed]
    assert survivor.train(3) == alone.train(3)
    expected = weights(alone.model) if setup.stage == 0 else masters(alone.model)
    deepspeed_clean.release(survivor.engine, master=True)
    assert_weights(survivor.model, expected)
    assert not any(vars(param) for model in models for param in model.parameters())


@one_and_two_ranks
@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(("first", "second"), [pair for pair in PAIRS if pair != (Setup(3), Setup(2))], ids=str)
def test_a_successor_on_the_same_model(ranks, first, second, full):
    deepspeed_clean.patch()
    reference = first.trained()
    reference.engine.destroy(full=True)
    reference = second.start(reference.model)
    expected = reference.train(4)

    model = first.model()
    before = state.of_model(model)
    old = first.trained(model)
    with pytest.warns(DeepSpeedCleanWarning, match="already had a DeepSpeed engine"):
        new = second.start(model)
    losses = new.train(2)
    with pytest.raises(DestroyedError, match="replaced by a later"):
        old.train(1)
    old.engine.destroy(full=full)
    losses += new.train(2)

    assert losses == expected
    found = masters(model)
    assert all(torch.equal(value, found[name]) for name, value in masters(reference.model).items())
    new.engine.destroy(full=True)
    assert_weights(model, weights(reference.model))
    state.assert_same(before, state.of_model(model))


@over(Setup(2), Setup(3))
def test_a_predecessor_is_freed_and_its_successor_spared_without_the_patch(ranks, setup):
    results = []
    for full in (False, True):
        start = warm_up(setup)
        old = setup.trained(**LARGE)
        old.engine.destroy()
        new = setup.trained(old.model)
        if full:
            deepspeed_clean.release(old.engine)
        results.append(new.train(2))
    deepspeed_clean.release(new.engine)
    assert results[0] == results[1]
    assert left_beyond(start, new.model.parameters()) <= 2


def test_a_lower_stage_on_a_model_that_zero3_holds_is_explained(ranks):
    deepspeed_clean.patch()
    run = Setup(3).trained()
    with pytest.raises(NoWeightsError, match=r"release\(model\)"):
        Setup(2).start(run.model)
    assert run.train(1)


@over(Setup(0, "fp32", optimizer="none"), Setup(2, optimizer="none"))
def test_engines_on_different_parameters_of_one_model_both_stay(ranks, setup):
    deepspeed_clean.patch()
    warnings.simplefilter("error", DeepSpeedCleanWarning)
    model = setup.model()
    engines = [
        deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(part.parameters()), config=setup.config())[0]
        for part in (model.layers, model.norm)
    ]
    trained = weights(model)

    assert deepspeed_clean.release(model).stage == setup.stage

    assert all("destroyed" in repr(engine) for engine in engines)
    assert_weights(model, trained)


def test_a_zero2_engine_has_no_claim_on_weights_that_zero3_took(ranks):
    old = Setup(2).trained()
    trained = weights(old.model)
    new = Setup(3).start(old.model)

    deepspeed_clean.release(new.engine)

    assert_weights(new.model, trained)


@over(Setup(2), Setup(3))
def test_a_second_initialize_that_fails_leaves_the_first_engine_training(ranks, setup):
    deepspeed_clean.patch()
    expected = setup.start().train(4)
    run = setup.trained()
    config = {key: value for key, value in setup.config().items() if key != "scheduler"}

    with pytest.raises(ZeroDivisionError):
        deepspeed.initialize(model=run.model, config=config, lr_scheduler=lambda _: 1 / 0)

    assert run.train(2) == expected[2:]


@pytest.mark.parametrize("trainer_first", [True, False])
def test_an_engine_that_only_evaluates_does_not_replace_one_that_trains(ranks, trainer_first):
    deepspeed_clean.patch()
    warnings.simplefilter("error", DeepSpeedCleanWarning)
    expected, model = Setup(2).start().train(3), Setup(2).model()
    setups = [Setup(2), Setup(0, optimizer="none")][:: 1 if trainer_first else -1]
    runs = {setup.optimizer: setup.start(model) for setup in setups}

    assert runs["none"].train(1) == expected[:1]
    assert runs["configured"].train(3) == expected
