"""Ranks agree through the rendezvous store: with little traffic, no litter, and a deadline even if it is frozen."""

import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

import deepspeed_clean
from deepspeed_clean import DeepSpeedCleanError, NoWeightsError, RankError
from deepspeed_clean.distributed import RankAgreement

from rig import crowd, stores
from rig import ranks as runner
from rig.faults import at_all_gather, within
from rig.setups import two_ranks
from rig.training import Setup, assert_weights, weights


@pytest.fixture(scope="module")
def server():
    with stores.host() as host:
        yield host


@pytest.fixture
def host(server):
    yield server
    server.thaw()
    store = server.connect()
    for key in store.list_keys():
        store.delete_key(key)


@pytest.fixture
def joining(host):
    return host.joining


def test_the_traffic_of_1024_ranks_is_linear(host):
    verdicts, nbytes, keys, _ = runner.run(crowd.meet, host, 1024, joining=host.joining)[0]
    assert verdicts == [1024] * 1024
    # Each message goes in once and comes out once. The rest is polling, which depends on the machine's speed.
    assert nbytes < 30 * 1024 * crowd.ROUNDS * len(crowd.MESSAGE)
    assert keys < 8


@two_ranks
def test_teardowns_leave_no_keys(ranks, host, joining):
    def keys():
        runner.from_all()
        return runner.from_all(sum("deepspeed_clean" in key for key in host.connect().list_keys()))[0]

    for mode in ("cpu", "rank0", "discard", "device", "sharded"):
        deepspeed_clean.release(Setup(3).trained(steps=1).engine, weights=mode)
    assert keys() <= 4


def attend(host, rank, message, timeout=20):
    agreement = RankAgreement(range(3), timeout, "the test", client=(host.connect(), rank))
    return agreement.agree("topic", message, lambda messages: list(messages.values()))


@pytest.mark.parametrize("late", range(3))
def test_what_a_killed_job_left_in_the_store_does_not_count(host, late):
    """torchrun restarts its workers on the same store."""
    store = RankAgreement(range(3), 1, "the test", client=(host.connect(), 0))._store
    store.set("state", json.dumps({"open": "old", "met": "older", "failed": None}))
    store.set("verdict", json.dumps([["topic"], ["stale"] * 3]))
    store.add("count/old", 2)
    for rank in (1, 2):
        store.set(f"post/{rank}", json.dumps(["old", ["topic", "stale"]]))

    def restarted(rank):
        time.sleep(0.3 * (rank == late))
        return attend(host, rank, f"new {rank}")

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(restarted, range(3))) == [["new 0", "new 1", "new 2"]] * 3


@two_ranks
def test_a_frozen_store_delays_no_mode_beyond_its_timeout(ranks, host, joining):
    runs = [Setup(3).trained(steps=1) for _ in range(2)]
    trained = weights(runs[0].model)
    runner.from_all()
    host.freeze()

    with within(0.5), pytest.raises(RankError, match="store did not answer"):
        deepspeed_clean.release(runs[0].engine, timeout=0.5)
    with within(0.5):
        deepspeed_clean.release(runs[0].engine, weights="sharded", timeout=0.5)
    with within(0.5):
        deepspeed_clean.release(runs[1].engine, weights="discard", timeout=0.5)

    runner.from_all()
    host.thaw()
    deepspeed_clean.release(runs[0].model, timeout=60)
    assert_weights(runs[0].model, trained)


@two_ranks
@pytest.mark.parametrize("mode", ["cpu", "rank0"])
@pytest.mark.sample(1)
def test_a_store_that_freezes_during_the_gather(ranks, host, joining, mode):
    """No rank can learn whether the others have their weights, so none may drop its shards."""
    run = Setup(3).trained(steps=1)
    trained = weights(run.model)

    def freeze():
        runner.from_all()
        host.freeze()

    with at_all_gather(1, freeze), within(2), pytest.raises(DeepSpeedCleanError, match="store did not answer"):
        deepspeed_clean.release(run.engine, weights=mode, timeout=2)
    with pytest.raises(NoWeightsError, match="sharded"):
        run.model.state_dict()
    with within(0.2), pytest.raises(RankError, match="keeps its shards"):
        deepspeed_clean.release(run.model, weights=mode, timeout=0.2)

    runner.from_all()
    host.thaw()
    deepspeed_clean.release(run.model, weights=mode, timeout=60)
    with contextlib.nullcontext() if mode == "cpu" or dist.get_rank() == 0 else pytest.raises(AssertionError):
        assert_weights(run.model, trained)
