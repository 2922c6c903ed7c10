"""After teardown the model is what it was before DeepSpeed, with the trained weights."""

import copy
import gc
import io

import deepspeed
import pytest
import torch
from torch import nn

import deepspeed_clean

from rig import measure, state
from rig.features import need_module
from rig.leaks import LARGE, warm_up
from rig.measure import MIB
from rig.setups import EVERY, STAGES, one_and_two_ranks, over
from rig.training import Net, Setup, assert_weights, batch, device, weights


def assert_usable(model, trained):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    assert_weights(torch.load(file, weights_only=False), trained)
    assert_weights(copy.deepcopy(model), trained)

    optimizer = torch.optim.SGD(model.parameters(), lr=10)
    model(batch(on=model.gain.device)).backward()
    optimizer.step()
    assert all((param.grad is not None) == param.requires_grad for param in model.parameters())
    assert not torch.equal(model.layers[0].weight.cpu(), trained["layers.0.weight"])


@one_and_two_ranks
@over(*EVERY)
@pytest.mark.sample(16)
def test_only_the_weights_remain_in_a_plain_model(ranks, setup):
    deepspeed_clean.patch()
    process, plain = state.of_process(), state.of_model(Net(depth=LARGE["depth"]))
    start = warm_up(setup)
    gc.disable()
    model = setup.model(**LARGE)
    model.layers[0].register_forward_hook(keep_output)
    model.layers[1].weight.partition_label = "the user's"
    before = state.of_model(model)
    if setup.zero_init:  # Its parameters never were plain, so they are compared with those of a model that is.
        before = {key: value for key, value in before.items() if key in plain or "label" in key[1]}
    buffers = {name: buffer.cpu().clone() for name, buffer in model.named_buffers()}
    run = setup.trained(model)
    trained = weights(model)

    run.engine.destroy(full=True)

    assert measure.live() - start - 2 * measure.size_of(trained.values()) <= 2 * MIB  # The model, and this copy.
    state.assert_same(before, state.of_model(model))
    state.assert_same(process, state.of_process())
    assert_weights(model, trained, on="cpu" if setup.stage == 3 else device())
    assert model.head.weight is model.embed.weight
    assert all(torch.equal(buffer.cpu(), buffers[name].to(buffer.dtype)) for name, buffer in model.named_buffers())
    assert all(param.untyped_storage().nbytes() == param.nbytes for param in model.parameters())
    assert_usable(model, trained)


def keep_output(module, inputs, output):
    return output


@over(Setup(2), Setup(3))
def test_plain_destroy_does_not_make_it_plain(ranks, setup):
    model = setup.model()
    before = state.of_model(model)
    setup.trained(model).engine.destroy()
    assert state.changes(before, state.of_model(model))


@one_and_two_ranks
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_one_model_through_every_stage_trains_like_fresh_copies(ranks, precision):
    deepspeed_clean.patch()
    model, held = Setup(0).model(), []
    for stage in (3, 2, 0, 3, 1):
        setup = Setup(stage, precision)
        fresh = Net()
        fresh.load_state_dict(model.state_dict())
        fresh.shift = model.shift.clone()
        losses = []
        for each in (fresh, model):
            held.append(setup.start(each))
            losses.append(held[-1].train(3))
            held[-1].engine.destroy(full=True)
        assert losses[0] == losses[1], stage
        assert_weights(model, weights(fresh))


@over(*STAGES)
def test_the_users_gradient_hooks_still_fire(ranks, setup):
    deepspeed_clean.patch()
    model, calls = setup.model(), []
    model.gain.register_post_accumulate_grad_hook(lambda _: calls.append("after"))
    model.gain.register_hook(lambda _: calls.append("before"))
    setup.trained(model).engine.destroy(full=True)
    calls.clear()

    model(batch(on=model.gain.device)).backward()

    assert calls == ["before", "after"]


def test_leaf_marks_and_external_parameters_stay_only_if_the_user_set_them(ranks):
    deepspeed_clean.patch()
    setup = Setup(3, zero={"leaf_module": {"names": ["layers.1", "layers.2"]}})
    model = setup.model()
    model.layers[0]._z3_leaf = model.layers[2]._z3_leaf = True
    deepspeed.zero.register_external_parameter(model, model.norm.weight)
    before = state.of_model(model)
    run = setup.trained(model)
    assert model.layers[1]._z3_leaf

    run.engine.destroy(full=True)

    state.assert_same(before, state.of_model(model))


class Borrowing(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.borrowed = [weight]
        deepspeed.zero.register_external_parameter(self, weight)

    def forward(self, x):
        return x @ self.borrowed[0]


def test_without_the_patch_the_external_parameters_stay_that_zero_3_cannot_find(ranks):
    setup = Setup(3, zero={"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0})
    model = setup.model()
    model.layers.append(Borrowing(model.layers[0].weight))
    model.register_forward_hook(lambda module, _, loss: loss + module.layers[1].bias.sum())  # It finds this one.
    before_keys = set(vars(model))
    for _ in range(2):
        deepspeed_clean.release(setup.trained(model).engine)
        assert [id(param) for _, param in model.layers[-1].ds_external_parameters()] == [id(model.layers[0].weight)]
        assert vars(model).keys() == before_keys


@over(
    Setup(
        2,
        extra={
            "optimizer": {"type": "Muon", "params": {"lr": 0.01, "torch_adam": True}},
            "zero_allow_untested_optimizer": True,
        },
    ),
    Setup(3, "fp32", extra={"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}),
    Setup(3, zero={"stage3_module_granularity_threshold": 10**6}),
)
def test_optional_features_leave_nothing(ranks, setup):
    need_module("deepspeed.runtime.zero.muon")  # The newest of the three.
    deepspeed_clean.patch()
    model = setup.model()
    before = state.of_model(model)
    run = setup.start(model)
    trained = weights(model)

    run.engine.destroy(full=True)

    state.assert_same(before, state.of_model(model))
    assert_weights(model, trained)


@over(Setup(2), Setup(3))
def test_a_parameter_outside_the_model_is_recovered_too(ranks, setup):
    deepspeed_clean.patch()
    run = setup.trained()
    trained = weights(run.model)
    removed = run.model.layers.pop(2)

    run.engine.destroy(full=True)

    assert vars(removed.weight) == {}
    assert torch.equal(removed.weight.cpu(), trained["layers.2.weight"])
    assert vars(removed).keys() == vars(nn.Linear(1, 1)).keys()
    assert removed(removed.bias).shape == removed.bias.shape


@over(Setup(2), Setup(3))
def test_teardown_in_inference_mode_leaves_a_trainable_model(ranks, setup):
    deepspeed_clean.patch()
    run = setup.trained()
    trained = weights(run.model)
    with torch.inference_mode():
        run.engine.destroy(full=True)
    assert_usable(run.model, trained)
