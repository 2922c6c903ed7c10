"""Ranks that disagree get an error, never a hang, and lose nothing."""

import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from deepspeed.runtime.zero.partition_parameters import GatheredParameters

import deepspeed_clean
from deepspeed_clean import RankError

from support.setups import over, two_ranks
from support.training import Setup, assert_weights, masters, weights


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


@two_ranks
def test_ranks_that_are_out_of_step_do_not_gather(ranks):
    run = Setup(3).trained()
    trained, message = weights(run.model), torch.ones(1)
    unmatched = dist.all_reduce(message, async_op=True) if dist.get_rank() == 0 else None
    with pytest.raises(RankError, match="out of step"):
        deepspeed_clean.release(run.engine)
    (unmatched or dist.all_reduce(message, async_op=True)).wait()
    deepspeed_clean.release(run.engine)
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
    run = Setup(3).trained()
    trained = weights(run.model)
    dist.barrier()
    dist.destroy_process_group()
    if ranks == 1:
        deepspeed_clean.release(run.engine)
        assert_weights(run.model, trained)
    else:
        with pytest.raises(RankError, match="process group has been destroyed"):
            deepspeed_clean.release(run.engine)
        assert deepspeed_clean.release(run.engine, weights="discard").weights_bytes == 0


def test_two_torchrun_nodes_pass_the_main_test(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    script = Path(__file__).with_name("torchrun_node.py")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    logs = [tmp_path / f"{node}.log" for node in (0, 1)]
    nodes = []
    try:
        for node, log in enumerate(logs):
            with log.open("w") as file:
                command = [*launcher, f"--master-port={port}", f"--node-rank={node}", script]
                nodes.append(subprocess.Popen(command, stdout=file, stderr=file))
        assert [node.wait(300) for node in nodes] == [0, 0], [log.read_text()[-3000:] for log in logs]
    finally:
        for node in nodes:
            node.terminate()
    assert all("passed at stage 3" in log.read_text() for log in logs)
