"""Whatever collective the other ranks wait in, they go on with the same process groups."""

import contextlib
import functools
import os
import threading
import time
from datetime import timedelta

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import deepspeed_clean
from deepspeed_clean import OptionError, RankError, recoverable
from deepspeed_clean.recovery import dummies

from rig import training
from rig.failing_steps import BUSY, failing, in_backward, on_ranks, one_step, start, state_of, undisturbed
from rig.faults import within
from rig.ranks import HAS_GPU, from_all
from rig.setups import over, two_ranks
from rig.training import Setup, device

three_ranks = pytest.mark.parametrize("ranks", [3])
_unfinished = []  # Dropping a block would end it.


def full(size, value=None):
    return torch.full((size,), dist.get_rank() + 1.0 if value is None else value, device=device())


def users_collectives(pairs):
    """Each returns what this rank got."""
    rank, ranks = dist.get_rank(), range(3)

    def into(result, call):
        def run():
            call(found := result())
            return str(found)

        return run

    def ring(received):
        for work in (dist.isend(full(3), (rank + 1) % 3), dist.irecv(received, (rank - 1) % 3)):
            work.wait()

    def coalesced(tensors):
        with dist._coalescing_manager(device=device() if HAS_GPU else None):
            for tensor in tensors:
                dist.all_reduce(tensor)

    def two_groups(tensor):
        for members, group in pairs.items():
            if rank in members:
                dist.all_reduce(tensor, dist.ReduceOp.MAX, group)

    def several():
        return [full(2) for _ in ranks]

    found = [
        into(lambda: full(2**19), dist.all_reduce),
        into(lambda: full(4), lambda tensor: dist.broadcast(tensor, 1)),
        into(lambda: full(4), lambda tensor: dist.reduce(tensor, 0)),
        into(several, lambda parts: dist.all_gather(parts, full(2))),
        into(several, lambda parts: dist.gather(full(2), parts if rank == 1 else None, 1)),
        into(several, lambda parts: dist.gather(full(2), parts if rank == 2 else None, 2)),
        into(lambda: full(2), lambda part: dist.scatter(part, several() if rank == 1 else None, 1)),
        into(lambda: full(2), lambda part: dist.reduce_scatter(part, several())),
        into(lambda: full(6), lambda out: dist.all_to_all_single(out, full(6))),
        into(lambda: full(6), lambda out: dist.all_to_all_single(out, full(3 * rank + 3), [1, 2, 3], [rank + 1] * 3)),
        into(lambda: [None] * 3, lambda objects: dist.all_gather_object(objects, "rank" * rank)),
        into(lambda: [rank], lambda objects: dist.broadcast_object_list(objects, 1)),
        into(several, coalesced),
        into(lambda: full(2), two_groups),
        dist.barrier,
    ]
    # NCCL needs a batch for a ring.
    return found if HAS_GPU else [*found, into(lambda: full(3), ring)]


@three_ranks
def test_the_users_own_collectives(ranks):
    calls = users_collectives({members: dist.new_group(members) for members in ((0, 1), (1, 2))})
    expected = [call() for call in calls]
    twin = undisturbed(make := functools.partial(start, Setup(2)), 1)
    run = make()
    for call, wanted in zip(calls, expected, strict=True):
        with failing(run, [1]):
            time.sleep(0.1 * (dist.get_rank() == 1))  # So that the others are inside the collective.
            on_ranks(1)()
            call()
        assert call() == wanted
    assert ([one_step(run)], state_of(run)) == twin


class WithExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(training.VOCABULARY, 16), nn.Linear(16, 16)
        self.moe = MoE(16, nn.Linear(16, 16), num_experts=2, ep_size=2, min_capacity=4, use_rts=False)

    def forward(self, tokens):
        hidden, balance, _ = self.moe(self.embed(tokens))
        return self.head(hidden).float().square().mean() + balance


@two_ranks
def test_expert_parallelism_with_its_groups(ranks):
    def make():
        torch.manual_seed(0)
        model, setup = WithExperts(), Setup(2)
        groups = split_params_into_different_moe_groups_for_optimizer(
            {"params": list(model.parameters()), "name": "all"}
        )
        engine, *_ = deepspeed.initialize(model=model, model_parameters=groups, config=setup.config())
        return training.Run(setup, model, engine, None, None, None)

    twin, run = undisturbed(make, 2), make()
    losses = [one_step(run)]
    for hook in (
        lambda: run.model.embed.register_forward_hook(on_ranks(0)),
        lambda: in_backward(run.model.head, on_ranks(0)),
    ):
        with hook(), failing(run, [0]):
            one_step(run)
    assert ([*losses, one_step(run)], state_of(run)) == twin


@two_ranks
def test_a_teacher_that_was_not_named_gets_in_step_too(ranks):
    def make():
        teachers.append(Setup(3, optimizer="none", zero=BUSY).start().engine)
        return start(Setup(3, zero=BUSY))

    def step(run):
        with torch.no_grad():
            taught = teachers[-1](training.batch()).item()
        return taught, one_step(run)

    teachers = []
    twin, run = undisturbed(make, 4, step), make()
    losses = [step(run) for _ in range(3)]
    with teachers[-1].module.layers[1].register_forward_hook(on_ranks(1)), failing(run, [1]):
        step(run)
    with failing(run, [0]):
        on_ranks(0)()
        step(run)
    assert ([*losses, step(run)], state_of(run)) == twin


@two_ranks
def test_a_thread_with_collectives_of_its_own_is_left_alone(ranks):
    run, group, sums = start(Setup(1)), dist.new_group(backend="gloo"), []

    def count():
        for _ in range(30):
            dist.all_reduce(total := torch.ones(()), group=group)
            sums.append(total.item())
            time.sleep(0.01)

    (thread := threading.Thread(target=count)).start()
    with failing(run, [0]):
        one_step(run, between=on_ranks(0))
    thread.join()
    assert sums == [2] * 30


@two_ranks
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_dummy_never_reaches_the_shards_through_a_block_for_writing(ranks, is_inside):
    deepspeed_clean.patch()
    run = start(Setup(3))
    one_step(run)
    before = state_of(run)
    with failing(run, [0]):
        time.sleep(0.1 * (dist.get_rank() == 0))
        on_ranks(*[0] * (not is_inside))()
        with deepspeed.zero.GatheredParameters(list(run.model.parameters()), modifier_rank=0), torch.no_grad():
            run.model.norm.weight.add_(1)
            on_ranks(0)()
    assert state_of(run) == before
    with recoverable(run.engine), deepspeed.zero.GatheredParameters(run.model.gain, modifier_rank=0):
        run.model.gain.data.fill_(3 + dist.get_rank())
    assert training.weights(run.model)["gain"] == 3


@two_ranks
def test_held_back_gradients_are_not_reduced_on_the_way_out(ranks):
    def step(run, between=lambda: None):
        with run.engine.coalesce_grad_reduction():
            for number in range(2):
                run.engine.backward(run.engine(training.batch(number)))
                between()
        run.engine.step()

    if not hasattr(deepspeed.DeepSpeedEngine, "coalesce_grad_reduction"):
        pytest.skip("this release cannot hold gradients back")
    twin = undisturbed(make := functools.partial(start, Setup(3, zero=BUSY)), 1, step)
    with failing(run := make(), [1]):
        step(run, on_ranks(1))
    assert ([step(run)], state_of(run)) == twin


@two_ranks
def test_a_device_without_room_for_a_dummy(ranks, monkeypatch):
    run, attempts, allocate = start(Setup(2)), [], dummies._zeros

    def only_on_the_host(nbytes, place, *, in_host_memory):
        attempts.append(in_host_memory)
        if not in_host_memory:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return allocate(nbytes, place, in_host_memory=True)

    monkeypatch.setattr(dummies, "_zeros", only_on_the_host)
    with failing(run, [1]):
        time.sleep(0.2 * dist.get_rank())
        on_ranks(1)()
        dist.all_reduce(full(2**20))
    assert from_all(attempts) == [[], [False, False, True]]
    one_step(run)


@two_ranks
def test_a_receive_from_any_rank_is_refused(ranks):
    run = start(Setup(1))
    with pytest.raises(OptionError, match="needs a source"), recoverable(run.engine):
        dist.recv(full(1))


@two_ranks
@pytest.mark.skipif(HAS_GPU, reason="NCCL's watchdog ends the ranks")
@over(Setup(2), Setup(3))
def test_nothing_reports_success_on_a_group_that_has_timed_out(ranks, setup):
    run = start(setup)
    one_step(run)
    point = deepspeed_clean.snapshot(run.engine)
    weights = dict(deepspeed_clean.iter_weights(run.engine))
    for rank in range(2):  # One after the other, so both have started equally many.
        if rank == dist.get_rank():
            with pytest.raises(RuntimeError):
                dist.group.WORLD.allreduce([full(1)], dist.ReduceOp.SUM, timedelta(seconds=0.2)).wait()
        from_all()
    for call in (point.restore, functools.partial(deepspeed_clean.load_weights, run.engine, weights)):
        with within(10), pytest.raises(RankError, match=r"can no longer be used.*new process groups"):
            call(timeout=10)
    with within(10), pytest.raises(RankError, match="can no longer be used"), recoverable(run.engine, timeout=10):
        dist.barrier()


def die():
    """End this process. A child without its threads and connections returns, to give the test's result."""
    if os.fork():
        os._exit(0)
    for name in os.listdir("/proc/self/fd"):
        if os.path.realpath(f"/proc/self/fd/{name}").rpartition("/")[2].startswith("socket:"):
            os.close(int(name))


@three_ranks
@pytest.mark.parametrize(
    "is_inside", [False, pytest.param(True, marks=pytest.mark.skipif(HAS_GPU, reason="NCCL's watchdog ends the rest"))]
)
def test_a_rank_that_has_died(ranks, is_inside):
    run = start(Setup(2))
    one_step(run)
    before = training.weights(run.model)
    from_all()
    if dist.get_rank() == 2:
        _unfinished.append(block := recoverable(run.engine))
        if is_inside:
            block.__enter__()
        return die()
    with within(3), pytest.raises(RankError, match="did not join"), recoverable(run.engine, timeout=3):
        one_step(run)
    return training.assert_weights(run.model, before)


@two_ranks
def test_a_collective_that_fails_to_start_after_the_alarm_has_counted_it(ranks):
    class Slow(TorchDispatchMode):
        def __torch_dispatch__(self, operator, *_, **__):
            time.sleep(1.5)
            raise torch.OutOfMemoryError("planted")

    expected, run, tensor = undisturbed(functools.partial(start, Setup(2)), 1), start(Setup(2)), full(3)
    with within(0), pytest.raises(deepspeed_clean.StepFailedError), recoverable(run.engine, timeout=10):
        from_all()
        with Slow() if dist.get_rank() else contextlib.nullcontext():
            dist.all_reduce(tensor, async_op=True)
        time.sleep(0.3)
        raise ValueError
    assert ([one_step(run)], state_of(run)) == expected


class Borrowing(nn.Linear):
    """Reads a weight of its child, as PEFT's layers do, or returns one. ZeRO-3 learns of that in the first pass."""

    def __init__(self, returns_it):
        super().__init__(65, 65)
        self.child, self.returns_it = nn.Linear(65, 65), returns_it
        self.child.register_forward_hook(lambda module, _, output: (output, module.weight) if returns_it else None)

    def forward(self, hidden):
        output, weight = self.child(hidden) if self.returns_it else (hidden, self.child.weight)
        return super().forward(output @ weight)


@two_ranks
@pytest.mark.parametrize("returns_it", [False, True])
def test_what_only_some_ranks_have_learnt_of_external_parameters_is_forgotten(ranks, returns_it):
    def wrap(model):
        model.layers[1] = Borrowing(returns_it)
        return model

    make = functools.partial(start, Setup(3, zero=BUSY), wrap)
    expected, run = undisturbed(make, 2), make()
    layer = run.model.layers[1]
    hook = layer.child.register_forward_hook if returns_it else layer.register_forward_pre_hook
    with hook(on_ranks(1)), failing(run, [1]):
        one_step(run)
    assert from_all([len(layer._external_params), layer.child.weight.is_external_param]) == [[0, False]] * 2
    assert ([one_step(run) for _ in range(2)], state_of(run)) == expected
