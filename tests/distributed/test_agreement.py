"""Ranks that disagree get an error, never a hang, and lose nothing."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch.distributed as dist
from deepspeed.runtime.zero.partition_parameters import GatheredParameters

import deepspeed_clean
from deepspeed_clean import RankError

from rig import stores
from rig.faults import within
from rig.ranks import from_all, join_again
from rig.setups import over, two_ranks
from rig.training import Setup, assert_weights, batch, masters, weights


@two_ranks
@pytest.mark.parametrize("asking", [0, 1])
@over(Setup(2), Setup(3))
def test_only_one_rank_asks_for_a_gather(ranks, setup, asking):
    run = setup.trained()
    if dist.get_rank() == asking:
        for _ in range(2):
            with pytest.raises(RankError, match=rf"\[{1 - asking}\] did not join .* 0\.3 s"):
                deepspeed_clean.release(run.engine, master=True, timeout=0.3)
    dist.barrier()

    run.train(1)
    expected = masters(run.model)
    deepspeed_clean.release(run.engine, master=True)
    assert_weights(run.model, expected)


@two_ranks
@pytest.mark.parametrize("options", [{"weights": "device"}, {"master": True}])
def test_ranks_pass_different_options(ranks, options):
    run = Setup(3).trained()
    trained = weights(run.model)
    with pytest.raises(RankError, match=r"different options \(rank 0: weights='auto', master=False; rank 1: "):
        deepspeed_clean.release(run.engine, **(options if dist.get_rank() else {}))
    deepspeed_clean.release(run.engine)
    assert_weights(run.model, trained)


@two_ranks
def test_one_rank_gathers_and_the_other_keeps_its_shards(ranks):
    run = Setup(3).trained()
    trained = weights(run.model)
    if dist.get_rank() == 0:
        with pytest.raises(RankError, match="did not join"):
            deepspeed_clean.release(run.engine, timeout=0.3)
    else:
        deepspeed_clean.release(run.engine, weights="sharded")
    dist.barrier()

    deepspeed_clean.release(run.model)

    assert_weights(run.model, trained)


@two_ranks
def test_ranks_release_different_models(ranks):
    runs = [Setup(3).trained(Setup(3).model(seed=seed)) for seed in (0, 1)]  # Alike but for their values.
    with pytest.raises(RankError, match="different models"):
        deepspeed_clean.release(runs[dist.get_rank()].engine)
    assert all(run.train(1) for run in runs)


@two_ranks
def test_a_write_block_that_only_one_rank_destroys_in(ranks):
    run = Setup(3).trained()
    with GatheredParameters(run.model.norm.weight, modifier_rank=1):
        run.model.norm.weight.data.fill_(dist.get_rank() + 4)
        if dist.get_rank() == 1:
            with pytest.raises(RankError, match="did not join"):
                deepspeed_clean.release(run.engine, weights="discard", timeout=0.3)
    assert (weights(run.model)["norm.weight"] == 5).all()


@pytest.mark.parametrize(("ranks", "keeper"), [(2, 0), (3, 2)])
@pytest.mark.parametrize("mode", ["cpu", "rank0"])
def test_no_rank_discards_what_another_gathers(ranks, keeper, mode):
    run = Setup(3).trained()
    trained = weights(run.model)
    with within(0), pytest.raises(RankError, match="pass weights='rank0' on every rank"):
        deepspeed_clean.release(run.engine, weights=mode if dist.get_rank() == keeper else "discard")
    deepspeed_clean.release(run.engine)
    assert_weights(run.model, trained)


@pytest.mark.parametrize("ranks", [3])
def test_a_rank_does_not_discard_while_another_waits_for_a_third(ranks):
    run = Setup(3).trained()
    trained, rank = weights(run.model), dist.get_rank()
    time.sleep(5 * (rank == 0))  # For longer than a rank that discards waits by itself.
    with pytest.raises(RankError, match="weights='rank0'"):
        deepspeed_clean.release(run.engine, weights="cpu" if rank == 1 else "discard")
    deepspeed_clean.release(run.engine)
    assert_weights(run.model, trained)


@two_ranks
def test_no_rank_discards_while_another_keeps_its_shards(ranks):
    run = Setup(3).trained()
    trained = weights(run.model)
    if dist.get_rank() == 0:
        deepspeed_clean.release(run.engine, weights="sharded")
    else:
        with pytest.raises(RankError, match="Rank 0 has just called it with weights='sharded'"):
            deepspeed_clean.release(run.engine, weights="discard")
    from_all()
    deepspeed_clean.release(run.model)
    assert_weights(run.model, trained)


@two_ranks
def test_a_rank_that_is_alone_discards_after_a_short_wait(ranks):
    run = Setup(3).trained()
    if dist.get_rank() == 1:
        with within(0):
            assert deepspeed_clean.release(run.engine, weights="discard").weights_bytes == 0
    from_all()


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize(("stage", "master"), [(3, False), (2, True)])
def test_threads_release_engines_in_different_orders(ranks, stage, master):
    setup = Setup(stage)
    runs = [setup.trained(setup.model(seed=seed), steps=1) for seed in range(3)]  # Alike but for their values.
    expected = [(masters if master else weights)(run.model) for run in runs]

    def release(index):
        time.sleep(0.2 * ((index + dist.get_rank()) % len(runs)))
        deepspeed_clean.release(runs[index].engine, master=master, timeout=60)

    with ThreadPoolExecutor(len(runs)) as pool:
        list(pool.map(release, range(len(runs))))

    for run, trained in zip(runs, expected, strict=True):
        assert_weights(run.model, trained)


@pytest.mark.parametrize("ranks", [3])
def test_ranks_that_come_and_go_at_different_times_still_meet(ranks):
    run = Setup(3).trained()
    trained, rank = weights(run.model), dist.get_rank()
    time.sleep(rank / 2)
    attempts = 0
    while "destroyed" not in repr(run.engine):
        attempts += 1
        try:
            deepspeed_clean.release(run.engine, timeout=[0.3, 60, 60][rank] if attempts < 3 else 60)
        except RankError as error:
            assert "did not join" in str(error)
    assert attempts == [3, 1, 1][rank]
    assert_weights(run.model, trained)


@pytest.mark.parametrize("ranks", [1, 2])
def test_after_the_process_group_is_gone(ranks):
    run, other = Setup(3).trained(), Setup(3).trained()
    trained = weights(run.model)
    run.engine(batch())  # Small parameters are gathered again.
    dist.barrier()
    dist.destroy_process_group()
    if ranks == 1:
        deepspeed_clean.release(run.engine)
        assert_weights(run.model, trained)
    else:
        with pytest.raises(RankError, match="process group has been destroyed"):
            deepspeed_clean.release(run.engine)
        assert deepspeed_clean.release(other.engine, weights="discard").weights_bytes == 0
        join_again()
        deepspeed_clean.release(run.engine)
        assert_weights(run.model, trained)


def test_two_torchrun_nodes_pass_the_main_test_and_tear_down_at_exit(tmp_path):
    port = stores.reserve_port()
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    logs = [tmp_path / f"{node}.log" for node in (0, 1)]
    nodes = []
    try:
        for node, log in enumerate(logs):
            with log.open("w") as file:
                command = [
                    *launcher,
                    f"--master-port={port}",
                    f"--node-rank={node}",
                    "-m",
                    "tests.distributed.torchrun_node",
                ]
                nodes.append(subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=file, stderr=file))
        assert [node.wait(300) for node in nodes] == [0, 0], [log.read_text()[-3000:] for log in logs]
    finally:
        for node in nodes:
            node.terminate()
    assert all("passed at stage 3" in log.read_text() and "passed at exit" in log.read_text() for log in logs)
