"""Ranks that have started different collectives, and ranks that only seem to have."""

import contextlib
import functools
import threading
import time

import pytest
import torch
import torch.distributed as dist

import deepspeed_clean
from deepspeed_clean import RankError

from rig import ranks as runner
from rig.faults import raising, within
from rig.ranks import HAS_GPU, from_all
from rig.setups import over, two_ranks
from rig.training import Setup, assert_weights, batch, device, weights

ON_THE_WORLD = Setup(3, zero_init=True)  # Its shards are in the default group, which users send on too.
SPELLINGS = [runner.BACKEND, "cpu:gloo,cuda:nccl" if HAS_GPU else "cpu:gloo", None]


@contextlib.contextmanager
def rank_0_ahead(*, waited_for=False):
    message = torch.ones(1, device=device())
    dist.all_reduce(message)  # NCCL connects in its first collective, and would wait for the others there.
    message.item()
    if dist.get_rank() == 0:
        work = dist.all_reduce(message, async_op=True)
        if waited_for and HAS_GPU:  # Now the current stream is blocked too, as after any ordinary collective.
            work.wait()
    yield
    from_all()
    (work if dist.get_rank() == 0 else dist.all_reduce(message, async_op=True)).wait()
    assert message.item() == dist.get_world_size() ** 2


@two_ranks
@pytest.mark.parametrize(
    "joining", [functools.partial(runner.join, backend=each) for each in SPELLINGS], ids=SPELLINGS
)
@pytest.mark.sample(1)
def test_ranks_that_are_out_of_step_do_not_gather(ranks, joining):
    run = ON_THE_WORLD.trained()
    trained = weights(run.model)
    with rank_0_ahead(), within(0), pytest.raises(RankError, match=r"out of step.*weights='sharded'"):
        deepspeed_clean.release(run.engine)
    deepspeed_clean.release(run.engine)
    assert_weights(run.model, trained)


@two_ranks
@pytest.mark.parametrize("waited_for", [False, True] if HAS_GPU else [False])
@over(ON_THE_WORLD, Setup(3, offload="both"), Setup(2))
def test_the_calls_that_the_refusal_names_recover_the_weights(ranks, setup, waited_for):
    run = setup.trained()
    trained = weights(run.model)
    with rank_0_ahead(waited_for=waited_for):
        with within(2):
            report = deepspeed_clean.release(run.engine, weights="sharded", timeout=2)
        assert ("blocked by a collective" in str(report)) == (HAS_GPU and dist.get_rank() == 0)
        from_all()
        with within(4):
            deepspeed_clean.release(run.model, weights="cpu", timeout=4)
        assert_weights(run.model, trained, on="cpu")


@two_ranks
def test_discarding_while_out_of_step(ranks):
    run = ON_THE_WORLD.trained()
    with rank_0_ahead(waited_for=True), within(2):
        assert deepspeed_clean.release(run.engine, weights="discard", timeout=2).weights_bytes == 0


@pytest.mark.parametrize("ranks", [3])
def test_point_to_point_messages_do_not_put_ranks_out_of_step(ranks):
    def send():
        message = torch.ones(1, device=device())
        if (rank := dist.get_rank()) < 2:
            (dist.recv if rank else dist.send)(message, 1 - rank)

    for use in (send, dist.barrier if HAS_GPU else dist.monitored_barrier):
        run = ON_THE_WORLD.trained(steps=1)
        trained = weights(run.model)
        use()
        deepspeed_clean.release(run.engine, timeout=60)
        assert_weights(run.model, trained)


@pytest.mark.parametrize("ranks", [2, 3])
@over(Setup(3), Setup(2))
@pytest.mark.sample(1)
def test_after_one_rank_runs_out_of_memory_in_its_forward(ranks, setup):
    """The others go on into collectives that it never joins. Here they do so on a thread, and tear down too."""
    run = setup.trained()
    trained = weights(run.model)

    def train():
        if HAS_GPU:
            torch.cuda.set_device(0 if torch.cuda.device_count() < ranks else dist.get_rank())
        run.engine.backward(run.engine(batch()))

    if dist.get_rank() == 1:
        run.model.layers[1].register_forward_pre_hook(raising(torch.OutOfMemoryError))
        with pytest.raises(torch.OutOfMemoryError):
            train()
    else:
        threading.Thread(target=train, daemon=True).start()
    time.sleep(2)

    if setup.stage == 3:
        with within(4), pytest.raises(RankError, match="out of step"):
            deepspeed_clean.release(run.engine, timeout=4)
    from_all()
    with within(2):
        deepspeed_clean.release(run.engine, weights="sharded", timeout=2)
    from_all()
    with within(6):
        deepspeed_clean.release(run.model, weights="cpu", timeout=6)
    assert_weights(run.model, trained, on="cpu")
