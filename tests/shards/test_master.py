"""`master=True`."""

import deepspeed
import pytest
import torch
import torch.distributed as dist

import deepspeed_clean

from rig import state
from rig.setups import one_and_two_ranks, over
from rig.training import Setup, assert_weights, batch, masters, weights


@one_and_two_ranks
@pytest.mark.parametrize("mode", ["auto", "sharded"])
@over(
    Setup(1),
    Setup(1, extra={"data_types": {"grad_accum_dtype": "fp32"}}),
    Setup(2, "fp16"),
    Setup(2, "fp32"),
    Setup(2, offload="optimizer", optimizer="native"),
    Setup(3, zero={"sub_group_size": 3000}),
    Setup(3, "fp16", zero_init=True),
    Setup(3, offload="both", optimizer="native"),
)
@pytest.mark.sample(4)
def test_the_master_weights_come_back_exactly(ranks, setup, mode):
    run = setup.trained()
    expected = masters(run.model)
    weight = expected["layers.0.weight"]
    assert setup.precision == "fp32" or not torch.equal(weight, weight.to(setup.dtype).float())

    report = deepspeed_clean.release(run.engine, weights=mode, master=True)
    deepspeed_clean.release(run.model)

    assert report.master
    assert_weights(run.model, expected)
    assert run.model(batch(on=run.model.gain.device)).isfinite()
    assert not any(vars(param) for param in run.model.parameters())


@over(Setup(0), Setup(0, "fp16"), pytest.param(Setup(0, "fp16", optimizer="native"), marks=pytest.mark.gpu))
def test_stage_0_has_master_weights_too(ranks, setup):
    run = setup.trained()
    groups = getattr(run.optimizer, "fp16_groups", None) or run.optimizer.bf16_groups
    trained = [param for group in groups for param in group]
    stepped = [param for group in run.optimizer.optimizer.param_groups for param in group["params"]]
    expected = torch.cat([param.detach().flatten() for param in stepped])

    deepspeed_clean.release(run.engine, master=True)

    found = [param.detach().flatten() for param in trained]
    assert torch.equal(torch.cat(found), expected[: sum(map(len, found))])  # Any more is padding.


@one_and_two_ranks
@pytest.mark.parametrize("option", ["round_robin_gradients", "parameter_alignment"])
def test_a_reordered_or_padded_flat_buffer(ranks, option):
    expected = masters(Setup(2, zero={"reduce_scatter": False}).trained(steps=1).model)
    run = Setup(2, zero={"reduce_scatter": False, option: True}).trained(steps=1)

    deepspeed_clean.release(run.engine, master=True)

    assert_weights(run.model, expected)


@one_and_two_ranks
@over(Setup(2), Setup(3))
def test_an_edit_since_the_last_step_is_not_undone(ranks, setup):
    run = setup.trained()
    expected = masters(run.model)
    with deepspeed.zero.GatheredParameters([run.model.layers[1].weight], modifier_rank=0):
        run.model.layers[1].weight.data[40] = 7
    expected["layers.1.weight"][40] = 7

    deepspeed_clean.release(run.engine, master=True)

    assert_weights(run.model, expected)


@over(Setup(2), Setup(3))
def test_an_old_engines_masters_do_not_overwrite_later_training(ranks, setup):
    old = setup.trained()
    old.engine.destroy()
    new = setup.trained(old.model, steps=3)
    new.engine.destroy()
    trained = weights(old.model)

    deepspeed_clean.release(old.engine, master=True)

    assert_weights(old.model.to(setup.dtype), trained)


@pytest.mark.parametrize("ranks", [2])
@over(Setup(2), Setup(3))
def test_master_weights_on_rank_0_only(ranks, setup):
    run = setup.trained()
    expected = masters(run.model)
    report = deepspeed_clean.release(run.engine, weights="rank0", master=True)
    if dist.get_rank() == 0:
        assert_weights(run.model, expected, on="cpu")
    else:
        assert report.weights_bytes == 0


def test_without_master_copies_the_weights_are_widened_and_the_report_says_so(ranks):
    setup = Setup(3, optimizer="none")
    model = setup.model()
    before = state.of_model(model)
    run = setup.trained(model)
    expected = {name: weight.float() for name, weight in weights(model).items()}

    report = deepspeed_clean.release(run.engine, master=True)

    assert_weights(model, expected)
    state.assert_same(before, state.of_model(model))
    assert f"{len(expected)} parameters had no master copy" in str(report)
