"""`iter_weights` gives a running engine's own values, whole, and the engine trains on as if nothing had happened."""

import itertools
import subprocess
import sys

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch import nn

import deepspeed_clean
from deepspeed_clean import iter_weights

from rig import faults, measure, training
from rig.moving import assert_equal, in_small_pieces, peak_of_streaming, state, streamed
from rig.ranks import HAS_GPU, from_all, join_again
from rig.setups import over, two_ranks
from rig.training import Setup, device

ACCUMULATING = {"gradient_accumulation_steps": 2}


@pytest.mark.parametrize(
    ("ranks", "setup"),
    [
        (1, Setup(0, "fp32")),
        (2, Setup(0)),
        (3, Setup(1, extra=ACCUMULATING)),
        (2, Setup(2, "fp16", offload="optimizer", extra=ACCUMULATING)),
        (1, Setup(3, offload="both", optimizer="native")),
        (2, Setup(3, zero_init=True, zero={"zero_hpz_partition_size": 2})),
        (3, Setup(3, zero_init=True, extra=ACCUMULATING)),
        (2, Setup(3, extra=ACCUMULATING)),
    ],
    ids=str,
)
def test_the_values_are_deepspeeds_own_and_training_is_not_disturbed(ranks, setup):
    in_small_pieces()
    if "zero_hpz_partition_size" in setup.zero:
        deepspeed_clean.patch()  # For a second such model.
    undisturbed, run, losses, kept = setup.start().train(4), setup.start(), [], []
    weights, expected = iter_weights(run.engine), state(run.model)
    for number in range(4):
        loss = run.engine(training.batch(number))
        halfway = dict(weights)
        run.engine.backward(loss)
        assert_equal(dict(weights), halfway)
        training.step(run.engine)
        losses.append(loss.item())
        found = dict(weights)
        if (number + 1) % run.engine.gradient_accumulation_steps() == 0:  # Older releases cannot gather midway.
            expected = state(run.model)
        kept.append((found, expected))
    assert losses == undisturbed
    for found, expected in kept:
        assert_equal(found, expected)
        assert {tensor.device for tensor in found.values()} == {device()}
    if setup.stage:
        assert_equal(streamed(run.model, master=True), state(run.model, training.masters))


@two_ranks
def test_the_names_shapes_and_dtypes_are_known_to_one_rank_alone(ranks):
    run = Setup(3).trained()
    expected = {name: tensor for name, tensor in training.Net().state_dict().items() if name != "head.weight"}
    if dist.get_rank() == 1:
        weights = iter_weights(run.engine, dtype=torch.float16, timeout=1)
        assert (weights.names, len(weights)) == (list(expected), len(expected))
        assert weights.shapes == [tensor.shape for tensor in expected.values()]
        assert set(weights.dtypes) == {torch.float16}
    from_all()
    found = streamed(run.engine, dtype=torch.float16)
    assert list(found) == list(expected)
    assert_equal(found, {name: tensor.half() for name, tensor in state(run.model).items()})


@two_ranks
def test_wrappers_leave_no_prefix_and_an_ended_engine_still_gives_its_weights(ranks):
    model = training.Net()
    model.layers[0] = torch.compile(model.layers[0], backend="eager")
    engine = Setup(3).start(torch.compile(model, backend="eager")).engine
    expected = {name.replace("_orig_mod.", ""): tensor for name, tensor in state(model).items()}
    weights = iter_weights(engine)
    assert_equal(dict(weights), expected)
    assert_equal(streamed(nn.ModuleDict({"actor": engine})), {f"actor.{name}": t for name, t in expected.items()})
    for mode in ("sharded", "cpu"):
        deepspeed_clean.release(model, weights=mode)
        assert_equal(dict(weights), expected)
    deepspeed_clean.release(model, weights="discard")
    with pytest.raises(deepspeed_clean.NoWeightsError):
        dict(weights)


def assert_the_group_is_in_step():
    total = torch.ones(1, device=device())
    dist.all_reduce(total)
    assert total.item() == dist.get_world_size()


@pytest.mark.parametrize("ranks", [3])
def test_a_rank_that_leaves_the_loop_makes_the_others_raise(ranks):
    in_small_pieces()
    undisturbed, run = Setup(3).start().train(2), Setup(3).trained(steps=1)
    weights = iter_weights(run.engine, timeout=100)
    for leaver, count in itertools.product((0, 2), (1, 5, len(weights) - 1)):
        if dist.get_rank() == leaver:
            list(itertools.islice(weights, count))
        else:
            with faults.within(0), pytest.raises(deepspeed_clean.RankError, match=f"Rank {leaver} left the loop"):
                list(weights)
        assert_the_group_is_in_step()

    held = iter(iter_weights(run.engine, timeout=3))  # As a traceback would hold it.
    from_all()
    next(held)
    if dist.get_rank() != 1:
        with faults.within(3), pytest.raises(deepspeed_clean.RankError, match=r"\[1\] did not join"):
            list(held)
    assert_the_group_is_in_step()
    assert run.train(1) == undisturbed[1:]


@two_ranks
def test_ranks_may_leave_together_and_use_the_group_inside_the_loop(ranks):
    in_small_pieces()
    first, second = Setup(3).trained(), Setup(3).trained(steps=1)
    for count in (1, 4):
        list(itertools.islice(iter_weights(first.engine), count))
    found = {}
    for (name, one), (_, other) in zip(iter_weights(first.engine), iter_weights(second.engine), strict=False):
        assert_the_group_is_in_step()
        found[name] = one - other
    ones, others = state(first.model), state(second.model)
    assert_equal(found, {name: ones[name] - others[name] for name in ones})


@two_ranks
def test_an_interrupt_at_any_all_gather_stops_both_ranks_in_step(ranks):
    in_small_pieces()
    run = Setup(3).trained()
    expected = state(run.model)
    with faults.at_all_gather(0, None) as calls:
        streamed(run.engine)
    assert len(calls) > 5
    for number, after in itertools.product(range(1, len(calls) + 1), (False, True)):
        is_hit = dist.get_rank() == number % 2
        fault = faults.at_all_gather(number * is_hit, faults.raising(KeyboardInterrupt), after=after)
        with faults.within(0), fault, pytest.raises(KeyboardInterrupt if is_hit else deepspeed_clean.RankError):
            streamed(run.engine, timeout=100)
        assert_the_group_is_in_step()
    assert_equal(streamed(run.engine), expected)


@two_ranks
def test_a_new_process_group_stands_in_for_a_destroyed_one(ranks):
    in_small_pieces()
    run = Setup(3).trained()
    expected = state(run.model)
    dist.destroy_process_group()
    join_again()
    assert_equal(streamed(run.engine), expected)


@two_ranks
def test_a_collective_that_only_one_rank_has_started_is_not_taken_for_weights(ranks):
    if HAS_GPU:
        pytest.skip("it would block the GPU")
    in_small_pieces()
    run = Setup(3).trained()
    expected = state(run.model)
    if dist.get_rank():
        dist.all_reduce(torch.ones(1), group=run.model.gain.ds_process_group, async_op=True)
    assert_equal(streamed(run.engine, timeout=20), expected)


@two_ranks
def test_what_would_give_wrong_weights_is_refused(ranks):
    in_small_pieces()
    runs, rank = [Setup(3).trained(), Setup(3).trained(steps=1)], dist.get_rank()
    with pytest.raises(deepspeed_clean.RankError, match="different models"):
        streamed(runs[rank].engine)
    with pytest.raises(deepspeed_clean.RankError, match="different calls"):
        streamed(runs[0].engine, master=bool(rank))
    with pytest.raises(deepspeed_clean.DeepSpeedCleanError, match="took a step"):
        for _ in iter_weights(runs[0].engine):
            runs[0].train(1)
    from_all()
    weight = runs[0].model.frozen.weight
    with deepspeed.zero.GatheredParameters([weight], modifier_rank=0), pytest.raises(ValueError, match="Leave"):
        streamed(runs[0].engine)


@over(Setup(2), Setup(3))
def test_an_edit_since_the_last_step_is_in_the_stream(ranks, setup):
    run = setup.trained()
    with deepspeed.zero.GatheredParameters([run.model.norm.bias], modifier_rank=0):
        run.model.norm.bias.data.fill_(3)
        for master in (False, True):
            assert (streamed(run.engine, master=master)["norm.bias"] == 3).all()


def test_bad_arguments_are_named(ranks):
    model = nn.Linear(2, 2)
    for wrong in ({"dtype": torch.int8}, {"dtype": "bf16"}, {"device": "gpu"}, {"master": 1}, {"timeout": 0}):
        with pytest.raises(deepspeed_clean.OptionError, match=next(iter(wrong))):
            iter_weights(model, **wrong)
    for thing in (None, [model, nn.ReLU()], nn.Linear):
        with pytest.raises(deepspeed_clean.OptionError, match=r"Expected a DeepSpeed engine|Pass one model"):
            iter_weights(thing)
    with pytest.raises(deepspeed_clean.NoWeightsError, match="meta"):
        iter_weights(nn.Linear(2, 2, device="meta"))
    assert streamed(nn.ReLU()) == {}


@two_ranks
def test_the_peak_does_not_depend_on_the_models_size(ranks):
    peak_of_streaming(20 * HAS_GPU + 1)  # A GPU loads its kernels into the heap.
    total, peak, left = peak_of_streaming(100)
    assert total > 390 and peak < 200 and left < 2, (peak, left)
    in_small_pieces(bucket=2**20 * 4)
    (_, few, _), (_, many, _) = peak_of_streaming(10), peak_of_streaming(100)
    assert many < few + 8


def test_a_script_may_end_in_the_middle_of_a_loop():
    program = (
        "import torch, deepspeed_clean;"
        "loop = iter(deepspeed_clean.iter_weights(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))));"
        "print(next(loop)[0]); deepspeed_clean.held = loop"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout.endswith("0.weight\n") and "Exception ignored" not in done.stderr


@pytest.mark.gpu
def test_tensors_on_the_host_are_pinned_only_while_the_caller_drops_them(ranks):
    run = Setup(3).trained(width=2304, depth=24)
    kept, before = dict(deepspeed_clean.iter_weights(run.engine, device="cpu")), measure.pinned()
    assert not any(tensor.is_pinned() for tensor in kept.values())
    pinned = 0
    for name, tensor in deepspeed_clean.iter_weights(run.engine, device="cpu"):
        assert tensor.equal(kept[name])
        pinned += tensor.is_pinned()
    assert pinned > 15 and measure.pinned() - before <= 160 * measure.MIB
