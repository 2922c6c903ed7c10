"""An edit of the weights inside a block that fails stays on every rank, or on none."""

import functools
import hashlib
import time

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch import nn

import deepspeed_clean
from deepspeed_clean import PartialUpdateError, StepFailedError, recoverable
from deepspeed_clean.memory import extents, fingerprint

from rig import training
from rig.failing_steps import failing, on_ranks, one_step, start, state_of, undisturbed
from rig.ranks import from_all
from rig.setups import over, two_ranks
from rig.training import Setup
from tests.fixes.test_edits import WAYS

LOCAL_WAYS = [way for name, way in WAYS.items() if name != "block"]


def digest(model):
    values = torch.cat([weight.flatten().float() for weight in training.weights(model).values()])
    return hashlib.sha256(values.numpy().tobytes()).hexdigest()


def fail_with(run, edit, editors, failing_rank=1):
    """A block in which only these ranks come as far as the edit."""
    with failing(run, [failing_rank]), torch.no_grad():
        if dist.get_rank() in editors:
            edit()
        from_all()
        on_ranks(failing_rank)()


def good_step(run, edit=lambda: None):
    with recoverable(run.engine):
        edit()
        one_step(run)


@pytest.mark.parametrize("ranks", [2, 3])
@over(Setup(0, "fp32"), Setup(0), Setup(1), Setup(2), Setup(2, offload="optimizer"))
def test_all_ranks_get_the_weights_of_one_that_has_not_failed(ranks, setup):
    deepspeed_clean.patch()

    def train(editors):
        run = start(setup)
        weight = run.model.layers[1].weight
        for number, way in enumerate(LOCAL_WAYS):
            one_step(run)
            before, new = weight.clone(), torch.full_like(weight, number / 100)
            fail_with(run, lambda way=way, new=new: way(weight, new), editors(number), failing_rank=number % 2)
            assert weight.equal(new if number % 4 < 2 else before), number
        one_step(run)
        assert len(set(from_all(digest(run.model)))) == 1
        return state_of(run)

    # Rank 0 or 1 fails, and it is the other one whose weights count.
    uneven = train(lambda number: [1 - number % 2 if number % 4 < 2 else number % 2])
    assert uneven == train(lambda number: range(ranks) if number % 4 < 2 else [])


@two_ranks
def test_a_weight_in_channels_last_is_made_equal_too_also_without_room_for_a_fingerprint(ranks, monkeypatch):
    run = Setup(0, "fp32").start(model := nn.Conv2d(3, 5, 2))
    model.to(memory_format=torch.channels_last)
    monkeypatch.setattr(fingerprint, "of", on_ranks(0, 1))
    new = torch.arange(60.0, device=training.device()).view(5, 3, 2, 2)
    fail_with(run, lambda: model.weight.copy_(new), [0])
    assert model.weight.equal(new) and not model.weight.is_contiguous()


@two_ranks
@over(Setup(0), Setup(2))
def test_an_average_that_each_step_moves_is_made_equal(ranks, setup):
    deepspeed_clean.patch()  # Without it, stage 0 of DeepSpeed 0.18 undoes the edits at each update.
    run = start(setup)

    def average():
        run.model.frozen.weight.data.lerp_(run.model.layers[0].weight.data, 0.1)

    for _ in range(4):
        good_step(run, average)
    before = run.model.frozen.weight.clone()
    fail_with(run, average, [0])
    assert len(set(from_all(digest(run.model)))) == 1 and not run.model.frozen.weight.equal(before)


@two_ranks
@over(Setup(0), Setup(3))
def test_so_is_an_average_in_a_model_beside_the_engine(ranks, setup):
    run, average = start(setup), nn.Linear(3, 3).to(training.device())

    def step(models, between=lambda: None):
        with recoverable(models):
            between()
            average.weight.data.mul_(0.5)
            one_step(run)

    for _ in range(3):
        good_step(run)
    for _ in range(3):
        step([run.engine, average])
    expected = average.weight / 2
    with pytest.raises(StepFailedError):
        step([run.engine, average], on_ranks(1))
    assert average.weight.equal(expected)


@pytest.mark.parametrize("ranks", [3])
@pytest.mark.parametrize("kind", ["asleep", "not named"])
def test_a_model_that_one_rank_cannot_compare_is_left_alone(ranks, kind, tmp_path, monkeypatch):
    monkeypatch.setenv(extents.SWITCH, "0")  # On a GPU so small a model would stay, to keep its addresses.
    run, teacher, rank = start(Setup(0)), start(Setup(0, optimizer="none")), dist.get_rank()
    bias, is_named = teacher.model.frozen.bias, kind == "asleep" or rank < 2
    expected = bias + (rank == 0)
    with pytest.raises(StepFailedError), recoverable([run.engine, *[teacher.engine] * is_named], timeout=20):
        bias.data.add_(rank == 0)
        if kind == "asleep" and rank == 2:
            deepspeed_clean.sleep(teacher.engine, folder=tmp_path)
        from_all()
        on_ranks(1)()
    deepspeed_clean.wake(teacher.engine)
    assert bias.equal(expected)


@two_ranks
def test_constant_weights_are_not_read_at_each_step_and_an_uneven_edit_of_them_is_named(ranks, monkeypatch):
    run, reads, original = start(Setup(2)), [], fingerprint.of
    monkeypatch.setattr(fingerprint, "of", lambda tensors: reads.append(None) or original(tensors))
    for _ in range(4):
        good_step(run)
    assert len(reads) == 2
    bias, rank = run.model.frozen.bias, dist.get_rank()
    expected = bias + (rank == 0)
    with pytest.raises(PartialUpdateError, match=r"only some ranks had edited.*planted"), recoverable(run.engine):
        if rank == 0:
            bias.data.add_(1)
        from_all()
        on_ranks(1)()
    assert bias.equal(expected)
    dist.broadcast(bias.data, 0)
    good_step(run)


@two_ranks
@pytest.mark.parametrize("kind", ["a frozen layer", "local SGD", "local SGD after a warm-up"])
def test_weights_that_are_a_ranks_own_stay_so(ranks, kind):
    run = start(Setup(0, "fp32"))
    for _ in range(3 * ("warm-up" in kind)):
        good_step(run)
    if "local SGD" in kind:
        run.engine.enable_backward_allreduce = False
    else:
        run.model.frozen.bias.data.fill_(dist.get_rank())
    for _ in range(3):
        good_step(run)
    before = from_all(digest(run.model))
    fail_with(run, lambda: None, [])
    assert from_all(digest(run.model)) == before and len(set(before)) == 2


@two_ranks
def test_a_layer_that_only_some_ranks_have_frozen_so_far_is_no_edit(ranks):
    run = start(Setup(0))
    fail_with(run, lambda: run.model.norm.requires_grad_(False), [0])
    assert len(set(from_all(digest(run.model)))) == 1


@two_ranks
def test_an_edit_that_has_reached_the_master_weights_goes_back_with_the_weights(ranks):
    deepspeed_clean.patch()
    make = functools.partial(start, Setup(2, "fp32", optimizer="client"))
    twin, run = undisturbed(make, 1), make()
    with failing(run, [0]):
        run.engine.backward(run.engine(training.batch()))
        if dist.get_rank() == 0:
            for param in run.model.layers.parameters():
                param.data.add_(1)
            run.engine.optimizer.step = on_ranks(0)  # The edits are taken into the master weights before it.
        run.engine.step()
    vars(run.engine.optimizer).pop("step", None)
    assert ([one_step(run)], state_of(run)) == twin


@two_ranks
@over(Setup(3), Setup(3, "fp32", offload="both"), Setup(3, zero={"zero_hpz_partition_size": 2}, zero_init=True))
@pytest.mark.parametrize("is_written", [False, True], ids=["gathered", "released"])
def test_zero3_takes_back_an_edit_that_a_rank_has_missed_and_keeps_an_earlier_one(ranks, setup, is_written):
    deepspeed_clean.patch()

    def train(fails):
        run = start(setup)
        bias = run.model.norm.bias

        def edit(way):
            way(bias, torch.ones_like(bias))
            if is_written:
                bias.partition()

        for way in LOCAL_WAYS:
            one_step(run)
            bias.data.add_(0.125)
            if fails:
                fail_with(run, lambda way=way: edit(way), [0])
        one_step(run)
        return state_of(run)

    assert train(fails=True) == train(fails=False)


@two_ranks
def test_an_edit_in_a_forward_pass_does_not_bring_a_dummys_values_into_the_shards(ranks):
    def make():
        run = start(Setup(3, zero={"stage3_prefetch_bucket_size": 0, "stage3_max_reuse_distance": 0}))
        run.model.layers[1].register_forward_pre_hook(normalize)
        return run

    def normalize(layer, _):
        layer.weight.data.div_(layer.weight.data.norm() / 4)

    deepspeed_clean.patch()
    twin, run = undisturbed(make, 2), make()
    losses = [one_step(run)]
    with run.model.layers[0].register_forward_hook(fail_late), failing(run, [1]):
        one_step(run)
    assert ([*losses, one_step(run)], state_of(run)) == twin


def fail_late(*_):
    time.sleep(0.2 * dist.get_rank())  # So that rank 0 waits in the next layer's gather.
    on_ranks(1)()


@two_ranks
@pytest.mark.parametrize("moment", ["before the passes", "between them", "after the update"])
def test_an_edit_of_a_weight_that_zero3_keeps_whole_reaches_its_shard(ranks, moment):
    deepspeed_clean.patch()
    run = start(Setup(3, "fp32"))
    bias = run.model.norm.bias

    def release_it_first(param, new):
        with deepspeed.zero.GatheredParameters([param]):
            pass
        param.copy_(new)

    for number, way in enumerate([*WAYS.values(), release_it_first]):
        run.train(1)
        new = torch.full_like(bias, number + 2.0)
        # Autograd refuses some edits between the passes, and rank 0 may get there before it hears of rank 1's error.
        with pytest.raises(Exception, match=r"planted|modified by an inplace operation"), recoverable(run.engine):
            if moment != "before the passes":
                run.loss = run.engine(training.batch())
            if moment == "after the update":
                run.engine.backward(run.loss)
                training.step(run.engine)
            with torch.no_grad():
                way(bias, new)
            from_all()
            on_ranks(1)()
            if moment == "between them":
                run.engine.backward(run.loss)
        assert not bias.numel() or bias.equal(new), number
        assert dict(deepspeed_clean.iter_weights(run.engine))["norm.bias"].equal(new), number
