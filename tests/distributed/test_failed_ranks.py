"""No rank waits out the timeout for one that has failed, or that is in another call."""

import functools
import gc
import tempfile
import time

import pytest
import torch.distributed as dist

import deepspeed_clean
from deepspeed_clean import OptionError, RankError, heap

from rig import faults
from rig.moving import assert_equal, other_weights, streamed
from rig.ranks import from_all
from rig.setups import two_ranks
from rig.training import Setup

LONG = 300


def calls_on(engine):
    return {
        "save_weights": functools.partial(deepspeed_clean.save_weights, engine, tempfile.mkdtemp()),
        "load_weights": functools.partial(deepspeed_clean.load_weights, engine, other_weights()),
        "iter_weights": functools.partial(streamed, engine),
        "snapshot": functools.partial(deepspeed_clean.snapshot, engine),
        "restore": deepspeed_clean.snapshot(engine).restore,
        "memory_report": functools.partial(deepspeed_clean.memory_report, engine, merge_ranks=True),
        "release": functools.partial(deepspeed_clean.release, engine),
    }


@two_ranks
def test_a_bad_argument_on_one_rank_reaches_the_other(ranks):
    run = Setup(3).trained()
    before = streamed(run.engine)
    for number, (name, call) in enumerate(calls_on(run.engine).items()):
        is_failing = dist.get_rank() == number % 2
        error, text = (OptionError, "timeout") if is_failing else (RankError, f"failed in {name}.*timeout must be")
        with faults.within(3), pytest.raises(error, match=text):
            call(timeout=-1 if is_failing else LONG)
        from_all()
    assert_equal(streamed(run.engine), before)


@pytest.mark.parametrize("ranks", [3])
def test_ranks_in_different_calls_say_so(ranks):
    run = Setup(3).trained()
    calls = calls_on(run.engine)
    for names in (("save_weights", "snapshot", "snapshot"), ("load_weights", "release", "iter_weights")):
        with faults.within(6), pytest.raises(RankError, match="different calls"):
            calls[names[dist.get_rank()]](timeout=LONG)
        from_all()
    calls["release"]()


@two_ranks
def test_a_failure_in_a_load_reaches_the_rank_that_is_in_its_stream(ranks):
    run, other = Setup(3).trained(), Setup(3).trained()
    source = 7 if dist.get_rank() else deepspeed_clean.iter_weights(other.engine, timeout=LONG)
    with faults.within(3), pytest.raises((OptionError, RankError), match="source must be"):
        deepspeed_clean.load_weights(run.engine, source, timeout=LONG)


@two_ranks
def test_a_rank_that_comes_after_the_other_gave_up_does_not_wait_and_a_failure_counts_once(ranks):
    run, rank = Setup(3).trained(), dist.get_rank()
    for late in (False, True):
        if late == bool(rank):
            with faults.within(3), pytest.raises(RankError, match="did not join"):
                deepspeed_clean.snapshot(run.engine, timeout=LONG if late else 0.5)
        from_all()
    with pytest.raises(OptionError):
        deepspeed_clean.snapshot(run.engine, device="nowhere")
    time.sleep(4 * rank)
    deepspeed_clean.snapshot(run.engine, timeout=LONG)


def test_an_interrupt_at_any_point_leaves_the_collector_on():
    with faults.at_event(0, None, heap.__file__) as seen:
        assert heap.without_collections(gc.isenabled) is False
    for number in range(1, len(seen) + 1):
        with (
            pytest.raises(KeyboardInterrupt),
            faults.at_event(number, faults.raising(KeyboardInterrupt), heap.__file__),
        ):
            heap.without_collections(gc.isenabled)
        assert gc.isenabled()
