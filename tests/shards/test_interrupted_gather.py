"""After Ctrl-C, an out-of-memory error or a stall in the gather, the group is in step and the weights come back."""

import contextlib
import itertools
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import deepspeed_clean
from deepspeed_clean import NoWeightsError, TeardownError
from deepspeed_clean.distributed import agreement
from deepspeed_clean.teardown import steps

from rig.faults import PACKAGE, at_all_gather, at_event, in_small_messages, raising, within
from rig.ranks import from_all
from rig.setups import over, two_ranks
from rig.training import Setup, assert_weights, device, masters, weights


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.1)


def assert_in_step(group):
    message = torch.ones(1, device=device())
    dist.all_reduce(message, group=group)
    assert message.item() == dist.get_world_size()


def count_all_gathers(setup, **options):
    run = setup.trained(steps=1)
    with at_all_gather(0, None) as calls:
        deepspeed_clean.release(run.engine, **options)
    assert len(calls) > 3
    return len(calls)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(
    ("setup", "master", "fault"),
    [(Setup(3), False, press_ctrl_c), (Setup(3, zero_init=True), True, None), (Setup(2), True, press_ctrl_c)],
    ids=["zero3", "zero3-master-oom", "zero2-master"],
)
@pytest.mark.sample(1)
def test_a_fault_at_the_first_a_middle_or_the_last_collective(ranks, setup, master, fault):
    in_small_messages()
    last, rank = count_all_gathers(setup, master=master), dist.get_rank()
    cases = itertools.product((1, 3, last), ([0], [ranks - 1], range(ranks)))
    for (number, failing), after in zip(cases, itertools.cycle((False, True))):
        run = setup.trained(steps=1)
        expected = (masters if master else weights)(run.model)
        group = getattr(run.model.gain, "ds_process_group", run.engine.data_parallel_group)
        fails = rank in failing

        with (
            at_all_gather(number * fails, fault or raising(torch.OutOfMemoryError), after=after),
            within(0),
            pytest.raises(KeyboardInterrupt if fails and fault else TeardownError),
        ):
            deepspeed_clean.release(run.engine, master=master, timeout=60)

        if setup.stage == 3:
            with pytest.raises(NoWeightsError, match=r"release\(model\)"):
                run.model.state_dict()
        deepspeed_clean.release(run.model, master=master, timeout=60)
        assert_weights(run.model, expected)
        assert_in_step(group)


@pytest.mark.parametrize(("ranks", "slow"), [(2, 0), (3, 2)])
def test_a_rank_that_stalls_for_longer_than_the_timeout(ranks, slow):
    in_small_messages()
    run = Setup(3).trained(steps=1)
    trained, group, is_slow = weights(run.model), run.model.gain.ds_process_group, dist.get_rank() == slow

    with (
        at_all_gather(2 * is_slow, from_all),  # Until the others have given up.
        contextlib.nullcontext() if is_slow else within(2),
        pytest.raises(TeardownError, match=r"timeout of 2 s.*release\(model"),
    ):
        deepspeed_clean.release(run.engine, timeout=2)
    if not is_slow:
        assert run.model.gain.ds_tensor.cpu().isfinite().all()
        from_all()

    assert_in_step(group)
    deepspeed_clean.release(run.model)
    assert_weights(run.model, trained)


@two_ranks
def test_collectives_that_a_second_interrupt_left_uneven_are_made_up(ranks):
    in_small_messages()
    run = Setup(3).trained(steps=1)
    trained, group, rank = weights(run.model), run.model.gain.ds_process_group, dist.get_rank()

    interrupt = raising(KeyboardInterrupt)
    with (
        at_all_gather(2 * rank, interrupt),
        at_all_gather(3 * rank, interrupt),
        pytest.raises((KeyboardInterrupt, TeardownError)),
    ):
        deepspeed_clean.release(run.engine, timeout=2)
    from_all()

    deepspeed_clean.release(run.model)
    assert_weights(run.model, trained)
    assert_in_step(group)


@two_ranks
@pytest.mark.parametrize("failing", [0, 1])
def test_an_interrupt_at_each_line_of_the_last_round(ranks, failing):
    """With weights="rank0", a rank that is wrong about how that round ended loses the model."""
    files = (f"{PACKAGE}/distributed/agreement", f"{PACKAGE}/teardown/recover")
    setup = Setup(3, optimizer="none")
    engine = setup.start(depth=0).engine
    with at_event(0, None, files) as seen:
        deepspeed_clean.release(engine, weights="rank0")
    start_of_round = f"{agreement.__file__}:{agreement.RankAgreement.agree.__code__.co_firstlineno}"
    last_round = max(index for index, place in enumerate(seen) if place == start_of_round)
    places = from_all([(place, seen.count(place)) for place in dict.fromkeys(seen[last_round:])])[failing]
    assert len(places) > 15

    for place, time_reached in places:
        run = setup.start(depth=0)
        trained = weights(run.model)
        with (
            contextlib.suppress(KeyboardInterrupt, TeardownError),
            at_event((place, time_reached * (dist.get_rank() == failing)), raising(KeyboardInterrupt), files),
        ):
            deepspeed_clean.release(run.engine, weights="rank0", timeout=5)
        from_all()
        deepspeed_clean.release(run.model, weights="rank0", timeout=20)
        if dist.get_rank() == 0:
            assert_weights(run.model, trained)


@over(Setup(3), Setup(3, optimizer="none"))
def test_after_an_interrupt_at_any_step_the_model_is_not_saved_as_empty_tensors(ranks, setup):
    for name in ("stop_engines", "stop_workers", "leave_shared_layers", "clean_parameters", "empty_engines"):
        run = setup.trained(steps=1)
        trained = weights(run.model)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(steps, name, lambda *args, **kwargs: raising(KeyboardInterrupt)())
            deepspeed_clean.release(run.engine)
        with pytest.raises(NoWeightsError, match="sharded"):
            run.model.state_dict()
        deepspeed_clean.release(run.model)
        assert_weights(run.model, trained)
