"""With `patch()` alone, an engine that is dropped gets collected."""

import copy
import gc
import weakref

import deepspeed
import pytest
import torch
from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK

import deepspeed_clean

from rig import measure
from rig import ranks as runner
from rig.measure import MIB
from rig.setups import STAGES, one_and_two_ranks, over
from rig.training import Net, Setup, batch, weights


def growth_per_engine(setup, patched, engines):
    if patched:
        deepspeed_clean.patch()
    template = Net(width=257)

    def loop(count):
        for _ in range(count):
            setup.trained(copy.deepcopy(template), steps=1)
        return measure.settled()

    start = loop(2)
    return (loop(engines) - start) / engines / MIB


@over(*(Setup(stage, offload="optimizer") for stage in (1, 2, 3)))
def test_the_loop_is_flat_only_with_the_patch(setup):
    (stock,), (patched,) = (runner.run(growth_per_engine, setup, *each) for each in ((False, 3), (True, 15)))
    assert stock > 2 or (setup.stage < 3 and deepspeed.__version__.startswith("0.17"))  # That one frees these.
    assert patched < 0.15


@one_and_two_ranks
@over(
    *STAGES,
    Setup(1, extra={"data_types": {"grad_accum_dtype": "fp32"}}),
    Setup(2, offload="optimizer", optimizer="client"),
    Setup(3, zero_init=True, offload="both"),
    Setup(3, optimizer="none"),
)
def test_a_dropped_engine_is_collected(ranks, setup):
    deepspeed_clean.patch()
    run = setup.trained(checkpointed=True, steps=3)
    references = [weakref.ref(each) for each in (run.engine, run.optimizer, run.model, run.model.embed.weight)]

    del run
    gc.collect()
    gc.collect()

    assert [type(reference()) for reference in references if reference() is not None] == []
    assert FWD_MODULE_STACK == []


@over(Setup(2), Setup(3))
def test_so_is_one_that_was_made_before_the_patch(ranks, setup):
    run = setup.trained()
    deepspeed_clean.patch()
    run.train()
    engine = weakref.ref(run.optimizer)
    del run
    gc.collect()
    assert engine() is None


@over(Setup(0), Setup(2))
def test_a_model_that_stores_its_output_is_collected(ranks, setup):
    deepspeed_clean.patch()
    model = setup.model()
    model.register_forward_hook(lambda module, _, output: setattr(module, "last", output))
    optimizer = weakref.ref(setup.trained(model).optimizer)
    del model
    gc.collect()
    assert optimizer() is None


def test_starting_an_engine_collects_the_dropped_ones(ranks):
    deepspeed_clean.patch()
    gc.set_threshold(0)
    optimizer = weakref.ref(Setup(2).trained().optimizer)
    assert optimizer() is not None
    Setup(0).start()
    assert optimizer() is None


@over(*STAGES)
def test_a_model_that_the_user_kept_goes_on_working(ranks, setup):
    deepspeed_clean.patch()
    run = setup.trained()
    with torch.no_grad():
        loss = run.engine(batch()).item()
    model, trained = run.model, weights(run.model)
    del run
    gc.collect()

    with torch.no_grad():
        assert model(batch()).item() == loss
    deepspeed_clean.release(model)
    assert all(torch.equal(param.cpu(), trained[name]) for name, param in model.named_parameters())


def collect(*_):
    gc.collect()


@over(*STAGES)
def test_collections_during_training_change_nothing(ranks, setup):
    expected = setup.start().train(3)
    deepspeed_clean.patch()
    run = setup.start()
    run.optimizer = None
    run.model.norm.register_forward_hook(collect)
    run.model.gain.register_hook(collect)
    assert run.train(3) == expected


@pytest.mark.parametrize("patched", [False, True])
def test_checkpointing_grows_the_module_stack_only_without_the_patch(ranks, patched):
    if patched:
        deepspeed_clean.patch()
    model = Setup(3).model(checkpointed=True)
    model.layers[1] = torch.nn.Sequential(model.layers[1], torch.nn.Tanh())
    run = Setup(3).start(model)
    depth = len(FWD_MODULE_STACK)
    run.train(3)
    assert (len(FWD_MODULE_STACK) == depth) == patched


@pytest.mark.parametrize("refers_to_engine", [False, True])
@over(Setup(2, offload="optimizer"), Setup(3))
def test_a_module_that_stores_its_output_does_not_keep_a_dropped_engine(ranks, setup, refers_to_engine):
    def train():
        model = setup.model()
        model.norm.register_forward_hook(lambda module, _, output: setattr(module, "kept", {"all": [(output, 1)]}))
        run = setup.trained(model)
        vars(model)["engine"] = run.engine if refers_to_engine else None
        return weakref.ref(run.optimizer)

    stock = train()
    deepspeed_clean.patch(skip="collectable")
    setup.trained()
    gc.collect()
    assert stock() is not None
    deepspeed_clean.patch()
    optimizer, run = train(), setup.trained()
    assert optimizer() is None
    run.model.norm.kept = run.engine(batch())
    setup.start()  # A graph that is newer than the last update is still wanted.
    run.engine.backward(run.model.norm.kept)
