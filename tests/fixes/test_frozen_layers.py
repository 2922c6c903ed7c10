"""`requires_grad` is obeyed after an engine's start."""

import dataclasses
import itertools

import deepspeed
import pytest
import torch
from packaging.version import Version

import deepspeed_clean

from rig import training
from rig.moving import assert_equal
from rig.setups import EVERY, over, two_ranks, zero2_and_zero3
from rig.training import Setup, weights


def moved_in(run, steps=2):
    before = weights(run.model)
    run.train(steps)
    return {name.rpartition(".")[0] for name, values in weights(run.model).items() if not values.equal(before[name])}


@two_ranks
@over(*(setup for setup in EVERY if setup.optimizer != "none"))
@pytest.mark.sample(8)
def test_a_frozen_layer_stays_and_trains_again_once_unfrozen(ranks, setup, tmp_path):
    deepspeed_clean.patch()
    run = setup.start()
    run.model.layers[0].requires_grad_(False)  # Before there is any state.
    assert {"layers.0", "layers.1"} & moved_in(run) == {"layers.1"}
    run.model.layers.requires_grad_(True)
    assert {"layers.0", "layers.1"} <= moved_in(run)
    for part in (run.model.embed, run.model.layers):  # All that rank 0 has of the master weights, below ZeRO-3.
        part.requires_grad_(False)
    run.model.gain.requires_grad_(False)
    assert moved_in(run) == {"norm"}
    run.engine.save_checkpoint(tmp_path)
    run.engine.load_checkpoint(tmp_path)
    assert moved_in(run) == {"norm"}


@zero2_and_zero3
def test_without_the_fix_momentum_moves_it(ranks, stage):
    deepspeed_clean.patch(skip="frozen_layers")
    run = Setup(stage).trained()
    run.model.layers[0].requires_grad_(False)
    assert "layers.0" in moved_in(run)


@over(Setup(2, "fp32", optimizer="client"), Setup(3, "fp32", offload="optimizer", optimizer="native"))
def test_the_other_layers_get_pytorchs_update(ranks, setup):
    deepspeed_clean.patch()
    twin, run = setup.model().to(training.device()), setup.start()
    optimizer = torch.optim.AdamW(twin.parameters(), weight_decay=run.optimizer.param_groups[0]["weight_decay"])
    for step in range(4):
        for model in (twin, run.model):
            model.layers[1].requires_grad_(step < 2)
        optimizer.param_groups[0]["lr"] = run.optimizer.param_groups[0]["lr"]
        twin(training.batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        run.train(1)
    torch.testing.assert_close(weights(run.model), weights(twin), rtol=0, atol=1e-3)


@over(*(Setup(stage, "fp32") for stage in range(4)), *(Setup(stage, "fp32", offload="optimizer") for stage in (2, 3)))
def test_a_layer_that_is_frozen_for_some_micro_batches_gets_the_gradients_of_the_others(ranks, setup):
    if (setup.stage == 3 or setup.offload) and Version(deepspeed.__version__) < Version("0.20"):
        pytest.skip("this release of DeepSpeed needs each parameter to get a gradient in every micro-batch")
    deepspeed_clean.patch()
    setup = dataclasses.replace(setup, optimizer="none", extra={"gradient_accumulation_steps": 2})
    model, twin = setup.model(), setup.model().to(training.device())
    ours, theirs = (torch.optim.SGD([p for p in each.parameters() if p.requires_grad], 10) for each in (model, twin))
    config = setup.config() | {"zero_allow_untested_optimizer": True}
    engine = deepspeed.initialize(model=model, optimizer=ours, config=config)[0]
    for trains in ([True, True], [True, False], [False, True], [False, False], [True, True]):
        for number, flag in enumerate(trains):
            for each in (model, twin):
                each.layers[1].requires_grad_(flag)
            (twin(training.batch(number)) / 2).backward()
            engine.backward(engine(training.batch(number)))
            training.step(engine)
        theirs.step()
        theirs.zero_grad()
        torch.testing.assert_close(weights(model), weights(twin), rtol=0, atol=1e-4, msg=f"{trains}: {{}}".format)


def test_an_unknown_optimizer_is_given_the_whole_tensor(ranks):
    class Shrinking(torch.optim.Optimizer):
        def step(self):
            self.param_groups[0]["params"][0].data.mul_(0.5)

    deepspeed_clean.patch()
    setup = Setup(2, optimizer="none", extra={"zero_allow_untested_optimizer": True})
    model = setup.model()
    optimizer = Shrinking([param for param in model.parameters() if param.requires_grad], {"lr": 1})
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=setup.config())[0]
    model.layers[0].requires_grad_(False)
    assert {"layers.0", "layers.1"} & moved_in(training.Run(Setup(2), model, engine, None, None, None)) == {"layers.1"}


def test_what_counts_is_the_backward_pass(ranks):
    deepspeed_clean.patch()
    run = Setup(2).trained()
    before = weights(run.model)
    run.model.layers[0].requires_grad_(False)
    run.engine.backward(run.engine(training.batch()))
    run.model.layers[0].requires_grad_(True)
    run.model.layers[1].requires_grad_(False)
    training.step(run.engine)
    assert [weights(run.model)[name].equal(before[name]) for name in ("layers.0.weight", "layers.1.weight")] == [
        True,
        False,
    ]


@two_ranks
@zero2_and_zero3
def test_a_layer_that_was_frozen_at_the_start_is_refused_and_a_new_engine_trains_it(ranks, stage):
    deepspeed_clean.patch()
    run = Setup(stage).trained()
    before = weights(run.model)
    run.model.frozen.requires_grad_(True)
    with pytest.raises(deepspeed_clean.DeepSpeedCleanError, match=r"'frozen.weight' was frozen.*initialize again"):
        run.train(1)
    deepspeed_clean.release(run.engine)
    assert_equal(weights(run.model), before)
    assert "frozen" in moved_in(Setup(stage).start(run.model))


def test_a_layer_that_another_optimizer_trains_is_left_to_it(ranks):
    deepspeed_clean.patch()
    run = Setup(2).trained()
    other = torch.optim.SGD(run.model.frozen.requires_grad_(True).parameters(), lr=1)
    assert "frozen" not in moved_in(run) and other.param_groups[0]["params"][0].grad.any()


@zero2_and_zero3
@pytest.mark.parametrize(
    "options", [{}, {"load_module_only": True, "load_optimizer_states": False}], ids=["all", "module"]
)
def test_a_checkpoint_is_whole_whatever_is_frozen_when_it_is_saved_or_loaded(ranks, stage, options, tmp_path):
    deepspeed_clean.patch()
    run = Setup(stage, "fp32").trained()
    params = [run.model.layers[0].weight, next(param for param in run.model.parameters() if not param.requires_grad)]
    expected, at_start = weights(run.model), [param.requires_grad for param in params]
    flipped = [not flag for flag in at_start]

    def use(flags):
        for param, flag in zip(params, flags, strict=True):
            param.requires_grad_(flag)

    for at_save, at_load in itertools.product([at_start, flipped], repeat=2):
        use(at_save)
        run.engine.save_checkpoint(tmp_path)
        assert [param.requires_grad for param in params] == at_save
        deepspeed_clean.load_weights(run.engine, {name: values * 0 for name, values in expected.items()}, strict=False)
        use(at_load)
        run.engine.load_checkpoint(tmp_path, **options)
        assert [param.requires_grad for param in params] == at_load
        assert_equal(weights(run.model), expected)
