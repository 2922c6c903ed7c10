"""Teardown touches only what is the engine's: not the caller's tensors and attributes, nor another model."""

import gc
import weakref

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch import nn

import deepspeed_clean
from deepspeed_clean import NoWeightsError

from rig.setups import STAGES, one_and_two_ranks, over
from rig.training import Setup, assert_weights, batch, device, weights

dropping = pytest.mark.parametrize(("ranks", "mode"), [(1, "discard"), (2, "discard"), (2, "rank0")])


def is_dropped(mode):
    return mode == "discard" or dist.get_rank() > 0


@dropping
@over(Setup(0, "fp32"), Setup(2, "fp32"))
def test_tensors_that_the_caller_holds_keep_their_values(ranks, mode, setup):
    model = setup.model().to(device())
    run = setup.trained(model)
    held = {"shift": model.shift, "frozen.weight": model.frozen.weight, "layers.0.weight": model.layers[0].weight}
    values = {name: tensor.detach().cpu().clone() for name, tensor in held.items()}

    report = deepspeed_clean.release(run.engine, weights=mode)

    assert ("2 parameters (33.0 KiB) keep their values" in str(report)) == is_dropped(mode)
    for name, tensor in held.items():
        assert torch.equal(tensor.detach().cpu(), values[name]), name
        assert tensor.untyped_storage().nbytes() == tensor.nbytes and not vars(tensor), name
    assert is_dropped(mode) == (sum(t.numel() for t in (*model.parameters(), *model.buffers())) == 0)


@dropping
@pytest.mark.parametrize("shares", ["a parameter", "a layer"])
@over(Setup(2), Setup(3))
def test_another_model_keeps_what_it_shares(ranks, mode, setup, shares):
    model = setup.model()
    other = nn.Sequential(nn.Linear(65, 65, bias=False) if shares == "a parameter" else model.layers[1])
    other[0].weight = model.layers[1].weight
    run = setup.trained(model)
    expected = weights(other)

    deepspeed_clean.release(run.engine, weights=mode)

    if (ranks, mode, setup.stage) == (2, "discard", 3):
        with pytest.raises(NoWeightsError, match="sharded"):
            other.state_dict()
        deepspeed_clean.release(other)
    assert_weights(other, expected)
    assert other(torch.ones(65, dtype=torch.bfloat16, device=other[0].weight.device)).isfinite().all()
    assert is_dropped(mode) == (model.layers[0].weight.numel() == 0)


@pytest.mark.parametrize("shares", ["a parameter", "a layer"])
def test_what_two_engines_share_goes_when_both_are_discarded(ranks, shares):
    first, second = Setup(2).model(), Setup(2).model()
    second.frozen = second.frozen if shares == "a parameter" else first.frozen
    second.frozen.weight = first.frozen.weight
    for run in [Setup(2).trained(model) for model in (first, second)]:
        assert second.frozen.weight.numel()
        deepspeed_clean.release(run.engine, weights="discard")
    assert not any(param.numel() for model in (first, second) for param in model.parameters())


def test_a_frozen_zero3_parameter_that_the_caller_holds_comes_back_whole(ranks):
    run = Setup(3).trained()
    frozen, expected = run.model.frozen.weight, weights(run.model)["frozen.weight"]
    deepspeed_clean.release(run.engine, weights="discard")
    assert torch.equal(frozen.cpu(), expected)


@over(Setup(2), Setup(3))
def test_a_wrapper_a_list_of_the_models_own_and_garbage_spare_nothing(ranks, setup):
    model = setup.model()
    model.memory = nn.LSTM(8, 8)  # It keeps its weights in a list too.
    wrapper, inner = nn.Sequential(model), model.layers
    run = setup.start(model)
    gc.disable()
    garbage = nn.Sequential(model.norm)
    vars(garbage)["itself"] = garbage
    del garbage
    params = [weakref.ref(param) for param in model.parameters()]

    deepspeed_clean.release(run.engine, weights="discard")

    assert not any(param.numel() for param in (*wrapper.parameters(), *inner.parameters()))
    assert all(param() is None or not param().numel() for param in params)


@over(*STAGES)
def test_discarding_searches_no_heap_if_nothing_else_holds_the_weights(ranks, setup):
    deepspeed_clean.patch()
    run = setup.trained()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("collect", "get_objects", "get_referrers"):
            patch.setattr(gc, name, None)
        assert run.engine.destroy(full=True, weights="discard").weights_bytes == 0


@one_and_two_ranks
@pytest.mark.parametrize("mode", ["discard", "rank0", "cpu"])
def test_a_torchscript_layer(ranks, mode):
    model = Setup(2).model()
    model.layers[1] = torch.jit.script(model.layers[1])
    run = Setup(2).trained(model)
    trained = weights(model)

    assert not deepspeed_clean.release(run.engine, weights=mode).survivors

    if mode != "cpu" and is_dropped(mode):
        assert model.layers[1].weight.numel() == 0
        with pytest.raises(NoWeightsError):
            model.layers[1](torch.ones(65))
    else:
        assert_weights(model, trained)


@over(Setup(2), Setup(3))
def test_the_callers_buffer_is_neither_moved_nor_widened(ranks, setup):
    model = setup.model()
    model.shift = mine = model.shift.to(device(), torch.bfloat16)
    deepspeed_clean.release(setup.trained(model).engine, weights="cpu", master=True)
    assert (mine.device, mine.dtype) == (device(), torch.bfloat16)
    assert torch.equal(model.shift, mine.cpu().float())


ON_PARAMETERS = {
    "grad_accum": 1,
    "_dp_group": 2,
    "is_external_param": 3,
    "ds_numel": 4,
    "_z3_optimizer": 5,
    "partition": 6,
}
ON_MODULES = {"pre_bwd_fn": 7, "ds_model_granularity": 8}


@pytest.mark.parametrize("patched", [False, True])
@over(*STAGES)
def test_a_users_attributes_stay_though_deepspeed_has_those_names(ranks, setup, patched):
    """Without `patch()` nobody has seen the values that this stage overwrites."""
    if patched:
        deepspeed_clean.patch()
    overwritten = [set(), *[{"grad_accum", "_dp_group"}] * 2, {*ON_PARAMETERS} - {"grad_accum", "_dp_group"}]
    model = setup.model()
    vars(model.gain).update(ON_PARAMETERS)
    vars(model.frozen.bias).update(grad_accum=1)
    on_modules = ON_MODULES if setup.stage < 3 else {}
    vars(model.norm).update(on_modules)
    engine = deepspeed.initialize(model=model, config=setup.config())[0]
    engine.backward(engine(batch()))

    deepspeed_clean.release(engine)

    lost = set() if patched else overwritten[setup.stage]
    assert vars(model.gain) == {name: value for name, value in ON_PARAMETERS.items() if name not in lost}
    assert vars(model.frozen.bias) == {"grad_accum": 1}
    assert on_modules.items() <= vars(model.norm).items()


def test_a_view_whose_graph_cannot_be_read_does_not_stop_a_teardown(ranks):
    run, base = Setup(2).trained(), torch.ones(3, requires_grad=True)
    unfinished, expected = run.engine(batch()), weights(run.model)  # Its graph makes teardown look at every tensor.
    with torch.no_grad():
        view = base[1:]
        base += 1
    with pytest.raises(RuntimeError, match="no_grad"):
        _ = view.grad_fn
    deepspeed_clean.release(run.engine)
    assert_weights(run.model, expected)
    with pytest.raises(deepspeed_clean.DestroyedError):
        unfinished.backward()
