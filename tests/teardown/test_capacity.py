"""When a teardown says that the weights fit, they do: an out-of-memory kill would take them with it."""

import os
import types

import psutil
import pytest
import torch.distributed as dist

import deepspeed_clean
from deepspeed_clean import DeepSpeedCleanWarning, DoesNotFitError
from deepspeed_clean.memory import capacity
from deepspeed_clean.shards import gather

from rig import measure
from rig.measure import MIB
from rig.setups import two_ranks
from rig.training import Setup, assert_weights, weights

SIZE = {"width": 1024, "depth": 7}  # 16 MiB in 16 bits.


def pretend_available(nbytes):
    psutil.virtual_memory = lambda: types.SimpleNamespace(available=nbytes)


def demand(machine="a", needed=60, freed=0, sharers=1, limit="host memory"):
    return capacity.Demand(
        needed={"host memory": needed},
        freed={"host memory": freed},
        room={"host memory": 10**6},
        machine=machine,
        hostname="the same in every container",
        limits={limit: (100, sharers)} if needed else {},
    )


@pytest.mark.parametrize(
    ("demands", "fits"),
    [
        ([demand()], True),
        ([demand(), demand()], False),
        ([demand(), demand(machine="b")], True),
        ([demand(limit="cgroup 1"), demand(limit="cgroup 2")], True),
        ([demand(freed=10), demand(freed=10)], True),
        ([demand(), demand(needed=0)], True),
        ([demand(sharers=2)], False),
        ([demand(needed=40, sharers=4), demand(needed=40, sharers=4)], False),
        ([demand(freed=60, sharers=8)], True),
    ],
)
def test_fitting_counts_every_rank_under_a_limit(demands, fits):
    assert (capacity.shortfall(demands) is None) == fits


@two_ranks
def test_a_rank_outside_the_engines_group_counts_whatever_the_launcher_says(ranks):
    """Widening at stage 0 involves no other rank, and yet each will do it."""
    os.environ.update(LOCAL_WORLD_SIZE="1", SLURM_NTASKS_PER_NODE="1")
    run = Setup(0, optimizer="none").trained(**SIZE)
    pretend_available(50 * MIB)
    with pytest.raises(DoesNotFitError, match=r"need 6\d\.\d MiB of host memory for 2 rank"):
        deepspeed_clean.release(run.engine, weights="cpu", master=True)
    dist.barrier()


def test_a_launcher_that_overstates_the_ranks_here_is_not_believed(ranks):
    os.environ.update(LOCAL_WORLD_SIZE="8")
    run = Setup(0, optimizer="none").trained(**SIZE)
    pretend_available(50 * MIB)
    assert deepspeed_clean.release(run.engine, weights="cpu", master=True).weights_bytes > 32 * MIB


@two_ranks
def test_wider_shards_must_fit_too(ranks):
    run = Setup(3, offload="param", pinned=False, optimizer="none").trained(**SIZE)
    trained = weights(run.model)
    pretend_available(8 * MIB)
    for mode in ("sharded", "auto"):
        with pytest.raises(DoesNotFitError, match="Nothing was changed"):
            deepspeed_clean.release(run.engine, weights=mode, master=True)

    pretend_available(40 * MIB)
    with pytest.warns(DeepSpeedCleanWarning, match="stay sharded"):
        deepspeed_clean.release(run.engine, master=True)

    pretend_available(2**40)
    deepspeed_clean.release(run.model)
    assert_weights(run.model, {name: weight.float() for name, weight in trained.items()})


@two_ranks
def test_memory_that_was_counted_on_and_not_freed_is_missed_by_all_ranks_together(ranks):
    run = Setup(3, offload="optimizer", pinned=False).trained(**SIZE)
    trained = weights(run.model)
    pretend_available(25 * MIB)  # As if freeing the optimizer gained nothing: enough for one rank.
    with pytest.raises(deepspeed_clean.TeardownError, match=r"After the engine was freed.*for 2 rank"):
        deepspeed_clean.release(run.engine, weights="cpu")
    deepspeed_clean.release(run.model, weights="rank0")
    if dist.get_rank() == 0:
        assert_weights(run.model, trained)


@pytest.mark.gpu
@two_ranks
def test_the_pinned_cache_is_emptied_before_the_gather(ranks):
    run = Setup(3, offload="optimizer").trained(**SIZE)
    before, during, original = measure.pinned(), [], gather.Gather.run
    gather.Gather.run = lambda *args: (during.append(measure.pinned()), original(*args))
    deepspeed_clean.release(run.engine, weights="cpu")
    assert before > 16 * MIB and during[0] < MIB
