"""An edit of a running engine's weights stays."""

import contextlib

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.ops.op_builder import AsyncIOBuilder
from torch import nn

import deepspeed_clean
from deepspeed_clean.weights import whole

from rig import families, training
from rig.faults import within
from rig.moving import assert_equal, streamed
from rig.ranks import from_all
from rig.setups import EVERY, over, two_ranks, zero2_and_zero3
from rig.training import Setup, masters, weights
from tests.teardown import test_nvme


def in_a_block(param, new):
    with deepspeed.zero.GatheredParameters([param], modifier_rank=0):
        param.copy_(new)


WAYS = {
    "in place": lambda param, new: param.copy_(new),
    "data": lambda param, new: param.data.copy_(new),
    "detach": lambda param, new: param.detach().mul_(0).add_(new),
    "assign": lambda param, new: setattr(param, "data", new.clone()),
    "index": lambda param, new: param.data.__setitem__(..., new),
    "foreach": lambda param, new: torch._foreach_copy_([param.data], [new]),
    "block": in_a_block,
}


def step_in_place(run):
    """A step that moves nothing, so that only the way in which it rewrites the weights shows."""
    for group in run.engine.optimizer.param_groups:
        group["lr"] = 0.0
    run.train(1)


def with_one_edit(values):
    edited = values.clone()
    edited.view(-1)[-1] += 0.5
    return edited


@two_ranks
@over(*(setup for setup in EVERY if setup.optimizer != "none"))
@pytest.mark.sample(8)
def test_every_way_of_editing_stays_and_other_elements_keep_their_precision(ranks, setup):
    deepspeed_clean.patch()
    run = setup.trained()
    has_masters = setup.stage > 0
    # At ZeRO-3 the first is at rest between steps, and the second stays whole.
    for way in WAYS:
        for name in ("layers.1.weight", "norm.bias"):
            expected, precise = weights(run.model), masters(run.model) if has_masters else None
            expected[name] = with_one_edit(expected[name])
            step_in_place(run)
            with torch.no_grad():
                WAYS[way](run.model.get_parameter(name), expected[name].to(training.device()))
            step_in_place(run)
            assert_equal(weights(run.model), expected)
            if has_masters:
                precise[name].view(-1)[-1] = expected[name].view(-1)[-1]
                assert_equal(masters(run.model), precise)


@zero2_and_zero3
def test_without_the_fix_the_update_undoes_an_edit(ranks, stage):
    deepspeed_clean.patch(skip="master_weights")
    run = Setup(stage).trained()
    before = weights(run.model)
    with torch.no_grad():
        in_a_block(run.model.embed.weight, torch.zeros(101, 65))
    step_in_place(run)
    assert_equal(weights(run.model), before)


@two_ranks
@zero2_and_zero3
def test_a_swap_that_is_undone_and_a_checkpoint_in_between_change_no_bit(ranks, stage, tmp_path):
    def train(swaps):
        run = Setup(stage).trained()
        if swaps:
            state = run.model.state_dict()
            backup = {name: values.clone() for name, values in state.items()}
            for values in state.values():
                values.fill_(0.25)
            run.engine.save_checkpoint(tmp_path)
            for name, values in state.items():
                values.copy_(backup[name])
        return run.train(), masters(run.model)

    stock = train(False)
    deepspeed_clean.patch()
    assert_equal(train(True), stock)
    resumed = Setup(stage).start()
    resumed.engine.load_checkpoint(tmp_path)
    step_in_place(resumed)
    assert all((values == 0.25).all() for values in weights(resumed.model).values())


@zero2_and_zero3
def test_master_weights_that_were_set_directly_stay_beside_an_edit(ranks, stage):
    deepspeed_clean.patch()
    run = Setup(stage).trained()
    deepspeed.utils.safe_set_full_fp32_param(run.model.layers[0].weight, torch.ones(65, 65, device=training.device()))
    nn.init.zeros_(run.model.layers[1].weight)
    step_in_place(run)
    found = weights(run.model)
    assert (found["layers.0.weight"] == 1).all() and not found["layers.1.weight"].any()


@two_ranks
def test_a_read_only_block_drops_its_own_edits_and_no_earlier_one(ranks):
    deepspeed_clean.patch()
    run = Setup(3).trained()
    run.model.norm.bias.data.fill_(2)
    expected = streamed(run.engine)
    with deepspeed.zero.GatheredParameters(list(run.model.parameters())), torch.no_grad():
        for param in run.model.parameters():
            param.data.add_(1)
    step_in_place(run)
    assert (expected["norm.bias"] == 2).all()
    assert_equal(streamed(run.engine), expected)


@two_ranks
def test_an_edit_of_the_shard_itself_is_not_undone_by_a_stale_copy(ranks):
    deepspeed_clean.patch()
    run = Setup(3).trained()
    assert run.model.norm.bias.data.abs().sum() > 0
    run.model.norm.bias.ds_tensor.data.fill_(3)
    step_in_place(run)
    assert (weights(run.model)["norm.bias"] == 3).all()


@two_ranks
@over(Setup(3), Setup(3, offload="both"), Setup(3, zero={"zero_hpz_partition_size": 2}), Setup(3, optimizer="none"))
def test_load_state_dict_takes_whole_tensors_at_zero3(ranks, setup):
    deepspeed_clean.patch()
    run, plain = setup.trained(), Setup(0).model(seed=5).to(training.device(), setup.dtype)
    with torch.no_grad():
        run.engine(training.batch())  # It leaves prefetches and hpZ's shards.
        assert not any(run.model.load_state_dict(plain.state_dict()))
        torch.testing.assert_close(run.engine(training.batch()), plain(training.batch()), rtol=0.01, atol=0)
    if setup.optimizer != "none":
        step_in_place(run)
    assert_equal(weights(run.model), weights(plain))
    run.model.load_state_dict(run.model.state_dict(), assign=True)
    assert run.model.layers[0].load_state_dict({"bias": plain.layers[0].bias}, strict=False).missing_keys == ["weight"]
    with pytest.raises(RuntimeError, match="size mismatch"):
        run.model.layers[0].load_state_dict({"weight": torch.ones(3, 3)}, strict=False)
    with pytest.raises(deepspeed_clean.NoWeightsError, match="is empty"):
        run.model.layers[0].load_state_dict({"weight": torch.ones(0)}, strict=False)
    with pytest.raises(deepspeed_clean.NoWeightsError, match="empty tensor"):
        run.model.embed.weight.data.copy_(run.model.embed.weight.data.clone())
    assert_equal(weights(run.model), weights(plain))


@two_ranks
def test_an_edit_at_rest_on_one_rank_alone_is_refused(ranks):
    deepspeed_clean.patch()
    whole.TIMEOUT = 0.5
    run = Setup(3).trained()
    before, layer = weights(run.model), run.model.layers[0]
    for edit in (layer.weight.data.zero_, lambda: layer.load_state_dict(nn.Linear(65, 65).state_dict())):
        if dist.get_rank() == 0:
            with within(5), pytest.raises(deepspeed_clean.RankError, match="GatheredParameters"):
                edit()
        from_all()
    step_in_place(run)
    assert_equal(weights(run.model), before)


@two_ranks
@pytest.mark.parametrize("in_block", [False, True])
def test_peft_merges_and_unmerges_at_zero3(ranks, in_block):
    deepspeed_clean.patch()
    model = families.with_lora()
    run = Setup(3, "fp32", zero={"stage3_param_persistence_threshold": 0}).start(model)
    families.train(run.engine)
    expected, before = families.logits(run.engine), weights(model)
    name = next(name for name in before if "base_layer" in name)
    for change, is_same in ((model.merge_adapter, False), (model.unmerge_adapter, True)):
        params = list(model.parameters())
        with deepspeed.zero.GatheredParameters(params, modifier_rank=0) if in_block else contextlib.nullcontext():
            change()
        assert torch.allclose(weights(model)[name], before[name], atol=1e-5) == is_same
        torch.testing.assert_close(families.logits(run.engine), expected, rtol=0, atol=1e-4)


def test_two_engines_that_share_a_layer_keep_each_others_updates(ranks):
    deepspeed_clean.patch()
    first, second = Setup(0).model(), Setup(0).model(seed=1)
    second.layers[0] = first.layers[0]
    runs = Setup(0).start(first), Setup(0).start(second)
    runs[0].train(1)
    expected = weights(first.layers[0])
    step_in_place(runs[1])
    assert_equal(weights(first.layers[0]), expected)


@two_ranks
def test_an_edit_outlives_a_snapshot_a_sleep_and_a_teardown(ranks):
    deepspeed_clean.patch()
    run = Setup(3).trained()
    run.model.embed.weight.data.fill_(0.5)
    run.model.norm.bias.data.fill_(0.5)
    point = deepspeed_clean.snapshot(run.engine)
    step_in_place(run)
    point.restore()
    deepspeed_clean.sleep(run.engine)
    run.model.layers[0].weight.data.fill_(0.5)
    deepspeed_clean.wake(run.engine)
    step_in_place(run)
    assert all((weights(run.model)[name] == 0.5).all() for name in ("embed.weight", "layers.0.weight", "norm.bias"))
    run.model.norm.bias.data.fill_(2)
    deepspeed_clean.release(run.engine, master=True)
    assert (run.model.norm.bias == 2).all()


def test_a_compiled_function_still_takes_parameters_data(ranks):
    deepspeed_clean.patch()
    layer = nn.Linear(3, 3)

    def function(x):
        with torch.no_grad():
            layer.bias.add_(1)
        return layer(x) + layer.weight.data.sum() + layer.weight.detach().sum()

    found = torch.compile(function, backend="eager", fullgraph=True)(torch.ones(3))
    with torch.no_grad():
        layer.bias.sub_(1)
    torch.testing.assert_close(found, function(torch.ones(3)))


@two_ranks
@pytest.mark.parametrize("with_optimizer", [False, True])
def test_an_edit_and_a_freeze_on_nvme(ranks, tmp_path, with_optimizer):
    if not AsyncIOBuilder().is_compatible():
        pytest.skip("needs libaio and its headers")
    deepspeed_clean.patch()
    setup = test_nvme.on_nvme(tmp_path)
    if not with_optimizer:
        del setup.zero["offload_optimizer"]
    run = setup.trained(**test_nvme.ON_DISK)
    run.model.layers[0].weight.data.fill_(0.5)
    run.model.layers[0].requires_grad_(False)
    run.train(1)
    assert (weights(run.model)["layers.0.weight"] == 0.5).all()


def test_a_checkpoint_that_has_a_layer_only_in_its_master_weights(ranks, tmp_path):
    deepspeed_clean.patch()
    run, resumed = Setup(2).trained(), Setup(2).start()
    run.model.layers[0].requires_grad_(False)
    run.engine.save_checkpoint(tmp_path, exclude_frozen_parameters=True)
    resumed.engine.load_checkpoint(tmp_path, load_module_strict=False)
    step_in_place(resumed)
    assert_equal(weights(resumed.model), weights(run.model))
