"""Teardown frees everything while the user still holds every handle."""

import gc
import sys
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import deepspeed_clean

from rig import measure
from rig.leaks import LARGE, warm_up
from rig.measure import MIB
from rig.setups import STAGES, one_and_two_ranks, over, two_ranks
from rig.training import Setup, batch, weights


@over(*STAGES)
def test_plain_destroy_leaves_the_leak_that_full_teardown_fixes(ranks, setup):
    deepspeed_clean.patch()
    start = warm_up(setup)
    run = setup.trained(**LARGE)
    size = measure.size_of(weights(run.model).values())

    assert run.engine.destroy() is None
    assert measure.settled() - start - size > 4 * size

    run.engine.destroy(full=True)
    assert measure.live() - start - size <= 2 * MIB


@one_and_two_ranks
@pytest.mark.parametrize("mode", ["device", "cpu", "rank0", "sharded", "discard"])
@over(Setup(2), Setup(3, offload="both"))
def test_each_mode_keeps_only_its_weights(ranks, setup, mode):
    deepspeed_clean.patch()
    start = warm_up(setup)
    run = setup.trained(**LARGE)
    share = {
        "rank0": torch.distributed.get_rank() == 0,
        "sharded": 1 / ranks if setup.stage == 3 else 1,
        "discard": 0,
    }.get(mode, 1)
    kept = share * measure.size_of(weights(run.model).values())

    report = run.engine.destroy(full=True, weights=mode)

    assert measure.live() - start - kept <= 2 * MIB
    assert report.weights_bytes == pytest.approx(kept, abs=10_000)


@one_and_two_ranks
@over(Setup(0), Setup(2, offload="optimizer"), Setup(3))
def test_master_weights_replace_the_16_bit_ones(ranks, setup):
    deepspeed_clean.patch()
    start = warm_up(setup, master=True)
    run = setup.trained(**LARGE)
    kept = 2 * measure.size_of(weights(run.model).values())

    run.engine.destroy(full=True, master=True)

    assert measure.live() - start - kept <= 2 * MIB


class Peak(TorchDispatchMode):
    """The most memory in use after any of PyTorch's operators."""

    nbytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.nbytes = max(self.nbytes, measure.level())
        return result


@two_ranks
@pytest.mark.parametrize(
    ("setup", "master", "copies"),
    [(Setup(3, optimizer="none"), False, 1), (Setup(3), False, 0), (Setup(3), True, 0), (Setup(2), True, 0)],
    ids=str,
)
@pytest.mark.sample(1)
def test_the_peak_of_a_gather(ranks, setup, master, copies):
    """An optimizer is freed first, and makes room for the whole weights. Without one they come on top."""
    for _ in range(2):  # The first time loads what loads on first use.
        run = setup.trained(width=701, depth=16)
        size, largest, before = measure.size_of(weights(run.model).values()), 701**2 * 2, measure.settled()
        with Peak() as peak:
            deepspeed_clean.release(run.engine, weights="device", master=master)
    assert copies * size <= max(peak.nbytes - before, 0) <= copies * size + 3 * largest


@pytest.mark.parametrize("other_output", [False, True])
@over(*STAGES)
def test_no_collection_is_needed_even_to_free_the_model(ranks, setup, other_output):
    deepspeed_clean.patch()
    run = setup.trained()
    run.kept = run.engine(batch()) * 2 if other_output else None
    gc.collect()
    gc.disable()
    collections = gc.get_stats()[2]["collections"]

    run.engine.destroy(full=True)
    references = [weakref.ref(each) for each in (*run.model.modules(), *run.model.parameters())]
    run.model = run.engine = None

    assert gc.get_stats()[2]["collections"] == collections
    assert not [reference() for reference in references if reference() is not None]


@over(Setup(2), Setup(3))
def test_a_hundred_cycles_stay_flat(ranks, setup):
    deepspeed_clean.patch()

    def cycles(count):
        for _ in range(count):
            setup.trained(steps=1).engine.destroy(full=True)
        return measure.settled(), measure.resources()

    start, resources = cycles(5)
    end, resources_after = cycles(100)

    per_engine = (end - start) / 100 / MIB
    assert per_engine < 0.15
    assert resources_after == resources


def test_a_tensor_that_the_user_kept_is_reported_and_stays_valid(ranks):
    deepspeed_clean.patch()
    run = Setup(2).trained()
    kept = run.optimizer.single_partition_of_fp32_groups[0].detach()
    copy = kept.clone()

    report = run.engine.destroy(full=True)

    (survivor,) = report.survivors
    assert (survivor.role, survivor.nbytes) == ("master_weights", kept.nbytes) and survivor.name.startswith("gain and")
    assert torch.equal(kept, copy)


def test_state_in_a_garbage_cycle_is_collected(ranks):
    deepspeed_clean.patch()
    run = Setup(2).trained()
    gc.disable()
    cycle = [run.optimizer.single_partition_of_fp32_groups[0]]
    cycle.append(cycle)
    reference = weakref.ref(cycle[0])
    del cycle

    report = run.engine.destroy(full=True)

    assert reference() is None
    assert report.survivors == ()


def test_attribute_dictionaries_shrink_back(ranks):
    run = Setup(3).trained()
    deepspeed_clean.release(run.engine)
    sizes = [sys.getsizeof(vars(each)) for each in (*run.model.modules(), *run.model.parameters())]
    fresh = Setup(3).model()
    assert max(sizes) <= 1.1 * max(sys.getsizeof(dict(vars(each).items())) for each in fresh.modules())
