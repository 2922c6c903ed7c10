"""What a `recoverable` block gives back, frees, raises and refuses."""

import contextlib
import functools
import pickle
import time

import pytest
import torch
import torch.distributed as dist

import deepspeed_clean
from deepspeed_clean import OptionError, PartialUpdateError, RankError, StepFailedError, recoverable

from rig import hugging_face as hf
from rig import measure, training
from rig.failing_steps import BUSY, failing, in_backward, on_ranks, one_step, start, state_of, undisturbed
from rig.faults import at_event, within
from rig.measure import MIB
from rig.ranks import HAS_GPU, from_all
from rig.setups import STAGES, one_and_two_ranks, over, two_ranks
from rig.training import Setup


def base_optimizer(run):
    return getattr(run.engine.optimizer, "optimizer", run.engine.optimizer)


@one_and_two_ranks
@over(*STAGES)
def test_the_engine_is_as_before_and_the_error_says_what_happened(ranks, setup):
    run = start(setup)
    one_step(run)
    small, before = run.model.norm.weight.clone(), None
    with in_backward(run.model.layers[1], on_ranks(ranks - 1)), failing(run, [ranks - 1]):
        one_step(run)
    assert torch.equal(run.model.norm.weight, small)
    before = state_of(run)
    with failing(run, list(range(ranks))) as caught:
        run.engine.eval()
        dist.barrier()
        raise KeyError("no such batch")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.ranks, error.out_of_memory) == (list(range(ranks)), False)
    assert "KeyError: 'no such batch'" in str(error) and type(caught.value.__cause__) is KeyError
    assert state_of(run) == before and run.model.dropout.training


@two_ranks
def test_a_real_allocation_that_fails_is_out_of_memory(ranks):
    with failing(run := start(Setup(3)), [1]) as caught:
        one_step(run, between=lambda: torch.empty(2**50 * dist.get_rank(), device=training.device()))
    assert caught.value.out_of_memory


@over(Setup(2, "fp32"), Setup(3, "fp32", zero=BUSY))
@two_ranks
@pytest.mark.parametrize("place", ["forward", "between", "backward"])
def test_activations_are_freed_while_the_error_and_the_loss_are_held(ranks, setup, place):
    run = setup.trained(width=256, depth=6)
    layer, fail = run.model.layers[3], on_ranks(0, 1)
    hooks = {"forward": lambda: layer.register_forward_hook(fail), "backward": lambda: in_backward(layer, fail)}
    run.engine.backward(run.engine(tokens := training.batch(size=4096)))  # Kernels for this shape.
    training.step(run.engine)
    in_use = torch.cuda.memory_allocated if HAS_GPU else measure.live  # A GPU loads new kernels into the heap.
    before = in_use()
    with hooks.get(place, contextlib.nullcontext)(), pytest.raises(StepFailedError) as caught, recoverable(run.engine):
        loss = run.engine(tokens) * 2
        assert in_use() - before > 40 * MIB
        if place == "between":
            dist.barrier()
            fail()
        run.engine.backward(loss)
    assert (left := in_use() - before) < 1.5 * MIB and caught.value.out_of_memory, left
    if place != "forward":
        with pytest.raises(deepspeed_clean.DeepSpeedCleanError, match="step that failed"):
            loss.backward()


def test_gradients_that_autograd_had_yet_to_pass_on_are_freed(ranks):
    run, inputs = Setup(2).trained(), torch.ones(2**22, device=training.device(), requires_grad=True)
    before = measure.live()
    with failing(run, [0]):
        branches = [inputs * 2, inputs * 3]
        branches[1].register_hook(on_ranks(0))
        torch.mul(branches.pop(0), branches.pop()).sum().backward()
    assert measure.live() - before < MIB


@two_ranks
@over(
    Setup(0, "fp32"),
    Setup(2, optimizer="client"),
    Setup(3, zero={"sub_group_size": 9000}),
    Setup(2, offload="optimizer", optimizer="native"),
)
def test_adams_first_allocation_is_part_of_what_is_undone(ranks, setup):
    twin = undisturbed(make := functools.partial(start, setup), 2)
    run, allocate, made = make(), torch.zeros_like, []

    def zeros_like(tensor, **options):
        if any(tensor.data_ptr() == each.data_ptr() for each in stepped):
            made.append(None)
            on_ranks(*[1] * (len(made) == 2 * len(stepped)))()
        return allocate(tensor, **options)

    stepped = getattr(run.engine.optimizer, "fp32_partitioned_groups_flat", None)
    stepped = stepped or [
        param for group in base_optimizer(run).param_groups for param in group["params"] if param.requires_grad
    ]
    with pytest.MonkeyPatch.context() as patch, failing(run, [1]):
        patch.setattr(torch, "zeros_like", zeros_like)
        one_step(run)
    assert not base_optimizer(run).state
    losses = []
    for _ in range(2):
        with recoverable(run.engine):
            losses.append(one_step(run))
    assert (losses, state_of(run)) == twin


@two_ranks
@over(Setup(0), Setup(2), Setup(3))
def test_a_failure_inside_the_update_is_told_to_all_and_leaves_usable_weights(ranks, setup):
    run = start(setup)
    one_step(run)
    point, old = deepspeed_clean.snapshot(run.engine), training.weights(run.model)
    losses, new, expected = one_step(run), training.weights(run.model), state_of(run)
    point.restore()
    with (
        base_optimizer(run).register_step_post_hook(on_ranks(1)),
        pytest.raises(PartialUpdateError, match=r"rank\(s\) \[1\].*save_weights.*planted"),
        recoverable(run.engine),
    ):
        one_step(run)
    for name, weight in training.weights(run.model).items():
        assert ((weight == old[name]) | (weight == new[name])).all(), name
    point.restore()
    assert (one_step(run), state_of(run)) == (losses, expected)


@two_ranks
@over(Setup(2), Setup(3))
def test_a_failure_after_the_update_leaves_the_step_taken(ranks, setup):
    twin = undisturbed(make := functools.partial(start, setup), 2)
    run, kind = make(), KeyError if dist.get_rank() == 0 else RankError
    slow = base_optimizer(run).register_step_post_hook(lambda *_: time.sleep(0.2 * dist.get_rank()))
    with slow, pytest.raises(kind, match="planted"), recoverable(run.engine):
        first = one_step(run)
        on_ranks(0, error=KeyError)()
        dist.all_reduce(run.loss.detach())
    assert ([first, one_step(run)], state_of(run)) == twin


@two_ranks
def test_a_failure_that_the_script_swallows_still_fails_the_step(ranks):
    twin = undisturbed(make := functools.partial(start, Setup(2, zero=BUSY)), 1)
    run = make()
    with in_backward(run.model.layers[0], on_ranks(0)), failing(run, [0]), contextlib.suppress(Exception):
        one_step(run)
    assert ([one_step(run)], state_of(run)) == twin


@two_ranks
def test_ctrl_c_in_the_passes_or_in_a_wait_for_other_ranks(ranks):
    twin = undisturbed(make := functools.partial(start, Setup(3, zero=BUSY)), 2)
    run, interrupt = make(), on_ranks(1, error=KeyboardInterrupt)
    kind = KeyboardInterrupt if dist.get_rank() else StepFailedError
    with run.model.layers[1].register_forward_hook(interrupt), pytest.raises(kind), recoverable(run.engine):
        one_step(run)
    late = base_optimizer(run).register_step_pre_hook(lambda *_: time.sleep(0.5 * (dist.get_rank() == 0)))
    files = deepspeed_clean.distributed.deadlines.__file__
    with late, within(5), pytest.raises(kind), recoverable(run.engine), at_event(20, interrupt, files):
        one_step(run)
    assert ([one_step(run), one_step(run)], state_of(run)) == twin


def test_after_ctrl_c_at_any_point_the_next_block_works(ranks):
    def block(point=None):
        with at_event(point, on_ranks(0, error=KeyboardInterrupt)) as seen, recoverable(run.engine):
            losses = one_step(run)
        return losses, seen

    run = start(Setup(2), width=8)
    one_step(run)
    before, (losses, seen) = deepspeed_clean.snapshot(run.engine), block()
    expected, places = (
        state_of(run),
        sorted(place for place in set(seen) if "/recovery/" in place or "events" in place),
    )
    assert len(places) > 40
    for place in places:
        for time_reached in {1, seen.count(place)}:
            before.restore()
            with pytest.raises(KeyboardInterrupt):
                block((place, time_reached))
            before.restore()
            with recoverable(run.engine):
                assert one_step(run) == losses, place
    assert state_of(run) == expected


@two_ranks
def test_a_rank_that_stays_away_or_goes_another_way(ranks):
    run = start(Setup(1))
    if dist.get_rank() == 0:
        with within(1), pytest.raises(RankError, match="did not join"), recoverable(run.engine, timeout=1):
            pytest.fail("the block must not start")
    from_all()
    before = state_of(run)
    with pytest.raises(RankError, match=r"undone on every rank.*did not join"), recoverable(run.engine, timeout=3):
        run.engine.backward(run.engine(training.batch()))
        if dist.get_rank():
            run.engine.step()
    assert state_of(run) == before


@two_ranks
def test_another_of_our_calls_in_the_block_does_not_wait_for_the_failed_rank(ranks):
    run = start(Setup(3))
    with within(5), failing(run, [1]):
        on_ranks(1)()
        dict(deepspeed_clean.iter_weights(run.engine))
    with recoverable(run.engine):
        assert dict(deepspeed_clean.iter_weights(run.engine))
        one_step(run)


def test_an_accelerator_counts_its_micro_batches_anew(ranks):
    def train(faults):
        plugin = hf.accelerate.DeepSpeedPlugin(
            hf_ds_config=Setup(2, extra={"gradient_accumulation_steps": 3}).config()
        )
        del plugin.deepspeed_config["optimizer"], plugin.deepspeed_config["scheduler"]
        accelerator = hf.accelerate.Accelerator(deepspeed_plugin=plugin)
        model = Setup(2).model()
        engine, _ = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        for fault in (*faults, None):
            with contextlib.suppress(StepFailedError), recoverable(accelerator):
                for number in range(3):
                    with accelerator.accumulate(engine):
                        on_ranks(*[0] * (number == fault))()
                        accelerator.backward(engine(training.batch(number)))
        assert engine.global_steps == 1
        deepspeed_clean.release(accelerator)
        return training.weights(model)

    expected = train([])
    assert all(torch.equal(weight, expected[name]) for name, weight in train([1]).items())


def test_a_quantized_model(ranks):
    from tests.teardown import test_quantized

    def losses(faults):
        torch.manual_seed(0)
        engine, found = test_quantized.train(test_quantized.Adapted(next(iter(test_quantized.LAYERS))), Setup(3)), []
        inputs = torch.ones(2, test_quantized.WIDTH, dtype=torch.bfloat16, device=training.device())
        for is_faulty in (*faults, False, False):
            with contextlib.suppress(StepFailedError), recoverable(engine):
                engine.backward(loss := engine(inputs).float().square().mean())
                on_ranks(*[0] * is_faulty)()
                engine.step()
                found.append(loss.item())
        return found

    assert losses([True]) == losses([])


def test_what_a_block_cannot_undo_is_refused(ranks):
    run, other = start(Setup(2, extra={"gradient_accumulation_steps": 2})), start(Setup(1))

    def refused(match, body=lambda: None, thing=run.engine, **options):
        with pytest.raises(OptionError, match=match), recoverable(thing, **options):
            body()

    before = state_of(run)
    refused("timeout must be", timeout=0)
    refused("2 of these train", thing=[run.engine, other.engine])
    refused("has an optimizer", thing=Setup(3, optimizer="none").start().engine)
    refused("no running DeepSpeed engine", thing=torch.nn.Linear(1, 1))
    before = state_of(run)
    refused("Another engine trains.*Nothing was changed", lambda: one_step(other))
    refused("cannot be nested", recoverable(run.engine).__enter__)
    assert state_of(run) == before
    refused("a second one has begun", lambda: [one_step(run) for _ in range(2)])
    assert (run.engine.global_steps, run.engine.micro_steps) == (1, 2)
    with deepspeed_clean.asleep(run.engine):
        refused("is asleep")
    for each in (run, other, start(Setup(0)), start(Setup(3))):
        each.engine.backward(each.engine(training.batch()))
        refused("gradients from before the block", thing=each.engine)


def test_a_block_that_ends_its_engine_gives_its_own_error_and_the_weights(ranks):
    run = Setup(3).trained()
    expected = training.weights(run.model)
    with pytest.raises(KeyError), recoverable(run.engine):
        deepspeed_clean.release(run.engine)
        raise KeyError
    training.assert_weights(run.model, expected)


@one_and_two_ranks
@over(
    Setup(0), Setup(1, zero=BUSY), Setup(2, zero=BUSY), Setup(3, zero=BUSY), Setup(2, offload="optimizer", zero=BUSY)
)
@pytest.mark.parametrize("owner", ["engine", "optimizer"])
def test_with_patch_zero_grad_is_enough_after_a_failure_on_every_rank(ranks, setup, owner):
    deepspeed_clean.patch()
    expected, run = setup.start().train(5), setup.start()
    losses = run.train(3)
    with in_backward(run.model.layers[0], on_ranks(0, 1)), pytest.raises(torch.OutOfMemoryError):
        loss = run.engine(training.batch(99))
        loss.backward() if owner == "optimizer" and setup.stage else run.engine.backward(loss)
    getattr(run, owner).zero_grad()
    assert losses + run.train(2) == expected


def test_a_load_or_a_restore_that_a_failure_would_half_undo_is_refused(ranks, tmp_path):
    run, reader = start(Setup(2)), start(Setup(0, optimizer="none"))
    point, state = deepspeed_clean.snapshot(run.engine), dict(deepspeed_clean.iter_weights(run.engine))
    with recoverable(run.engine):
        for call in (point.restore, lambda: deepspeed_clean.load_weights(run.engine, state)):
            with pytest.raises(OptionError, match=r"inside a recoverable\(\) block"):
                call()
        deepspeed_clean.load_weights(reader.engine, state)
        one_step(run)
    point.restore()
    run.engine.save_checkpoint(tmp_path)
    one_step(run)
    before = state_of(run)
    with pytest.raises(OptionError, match="load_checkpoint"), recoverable(run.engine):
        run.engine.load_checkpoint(tmp_path)
    assert state_of(run) == before
