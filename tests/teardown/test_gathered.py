"""Teardown while ZeRO-3 parameters are gathered, or on their way."""

import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from deepspeed.runtime.zero.partition_parameters import GatheredParameters, ZeroParamStatus

import deepspeed_clean
from deepspeed_clean._compat import partitions

from rig import state
from rig.features import need_module
from rig.setups import one_and_two_ranks, over, two_ranks
from rig.training import Setup, assert_weights, batch, finish_gathers, masters, weights


@one_and_two_ranks
@pytest.mark.parametrize("mode", ["cpu", "sharded"])
@pytest.mark.parametrize("master", [False, True])
@over(Setup(3), Setup(3, offload="both"))
def test_edits_in_an_open_block_reach_every_rank(ranks, setup, mode, master):
    model = setup.model()
    before = state.of_model(model)
    run = setup.trained(model)
    expected = (masters if master else weights)(model)
    edited = {name: model.get_parameter(name) for name in ("layers.0.weight", "norm.bias", "frozen.weight")}
    editor = ranks - 1

    with GatheredParameters(list(edited.values()), modifier_rank=editor):
        finish_gathers()
        for name, param in edited.items():
            param.data.fill_(3 if dist.get_rank() == editor else -1)
            expected[name].fill_(3)
        deepspeed_clean.release(run.engine, weights=mode, master=master)
    deepspeed_clean.release(model)

    assert_weights(model, expected)
    state.assert_same(before, state.of_model(model))


@two_ranks
def test_two_open_blocks_and_a_closed_one_that_was_kept(ranks):
    run = Setup(3).trained()
    expected = weights(run.model)
    first, second = (layer.weight for layer in run.model.layers[:2])
    closed = GatheredParameters([first, second], modifier_rank=0)
    with closed:
        finish_gathers()

    with GatheredParameters(first, modifier_rank=1), GatheredParameters(second, modifier_rank=0):
        for param in (first, second):
            param.data.fill_(dist.get_rank() + 10)
        deepspeed_clean.release(run.engine)

    expected["layers.0.weight"].fill_(11)
    expected["layers.1.weight"].fill_(10)
    assert_weights(run.model, expected)


@two_ranks
def test_a_read_only_block_drops_edits_as_its_exit_would(ranks):
    run = Setup(3).trained()
    expected = weights(run.model)
    with GatheredParameters(list(run.model.parameters())):
        run.model.layers[0].weight.data.fill_(dist.get_rank())
        deepspeed_clean.release(run.engine)
    assert_weights(run.model, expected)


@two_ranks
def test_a_block_over_two_models_goes_on_serving_the_other(ranks):
    gone, stays = Setup(3).trained(), Setup(3).trained()
    params = [run.model.layers[0].weight for run in (gone, stays)]

    with GatheredParameters(params, modifier_rank=1):
        finish_gathers()
        for param in params:
            param.data.fill_(dist.get_rank() + 1)
        deepspeed_clean.release(gone.engine)

    assert params[1].ds_status == ZeroParamStatus.NOT_AVAILABLE
    assert all((weights(run.model)["layers.0.weight"] == 2).all() for run in (gone, stays))


def test_a_parameter_resized_in_a_block_is_refused(ranks):
    run = Setup(3).trained()
    weight = run.model.layers[0].weight
    with GatheredParameters(weight, modifier_rank=0):
        original, weight.data = weight.data, weight.data.repeat(2, 1)
        with pytest.raises(deepspeed_clean.OptionError, match="changed its shape"):
            deepspeed_clean.release(run.engine)
        weight.data = original
    assert run.train(1)


@one_and_two_ranks
def test_an_edit_to_a_persistent_parameter_is_kept(ranks):
    if ranks > 1 and partitions.WAITS_ONLY_FOR_LAST_GATHER:
        pytest.skip("this release's gathered copies cannot be trusted on gloo")
    run = Setup(3, offload="both").trained()
    expected = weights(run.model)
    run.engine(batch())
    assert run.model.norm.weight.ds_status == ZeroParamStatus.AVAILABLE
    run.model.norm.weight.data.fill_(5)
    expected["norm.weight"].fill_(5)

    deepspeed_clean.release(run.engine)

    assert_weights(run.model, expected)


@two_ranks
def test_a_copy_that_was_gathered_in_lower_precision_is_not_written_back(ranks):
    need_module("deepspeed.runtime.torch_autocast")
    autocast = {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}
    run = Setup(3, "fp32", extra=autocast).trained(steps=3)
    expected = masters(run.model)
    run.engine.empty_partition_cache()
    run.engine(batch())
    bias = run.model.layers[0].bias
    assert bias.ds_status == ZeroParamStatus.AVAILABLE
    assert not torch.equal(bias.detach().cpu().float(), expected["layers.0.bias"])

    deepspeed_clean.release(run.engine)

    assert_weights(run.model, expected)


@one_and_two_ranks
@pytest.mark.parametrize("mode", ["cpu", "sharded"])
def test_prefetches_in_flight(ranks, mode):
    run = Setup(3, zero={"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 5000}).trained(steps=3)
    expected = weights(run.model)
    run.engine(batch())  # Prefetches for a backward pass that never comes.
    assert any(param.ds_status == ZeroParamStatus.INFLIGHT for param in run.model.parameters())

    deepspeed_clean.release(run.engine, weights=mode)
    assert mode == "cpu" or not any(param.numel() for param in run.model.parameters())
    deepspeed_clean.release(run.model)

    assert_weights(run.model, expected)


def test_with_the_patch_looking_for_blocks_needs_no_search_of_the_heap(ranks):
    deepspeed_clean.patch()
    run = Setup(3).trained()
    with (
        mock.patch.object(gc, "get_referrers", wraps=gc.get_referrers) as by_class,
        mock.patch.object(gc, "get_objects", wraps=gc.get_objects) as everything,
    ):
        run.engine.destroy(full=True)
    assert by_class.call_count == everything.call_count == 0
