"""Teardown across two hosts: network namespaces, joined by a link that can be cut."""

import ctypes
import functools
import os
import subprocess
from datetime import timedelta

import pytest
import torch.distributed as dist

import deepspeed_clean
from deepspeed_clean import DeepSpeedCleanError, NoWeightsError

from rig import ranks as runner
from rig.faults import at_all_gather, in_small_messages, within
from rig.setups import over, two_ranks
from rig.stores import NO_LOOKUPS
from rig.training import Setup, assert_weights, masters, weights

LINK = "link0"
ADDRESSES = ("10.77.0.1", "10.77.0.2")  # They exist only inside the two namespaces.


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


def join(hosts, rank, world, folder):
    with open(f"/run/netns/{hosts[rank]}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.environ.update(NO_LOOKUPS, GLOO_SOCKET_IFNAME=LINK, NCCL_SOCKET_IFNAME=LINK)
    store = dist.TCPStore(ADDRESSES[0], 29500, world, rank == 0, timedelta(seconds=runner.SECONDS))
    runner.join(rank, world, folder, store=store)


@pytest.fixture
def joining():
    hosts = [f"deepspeed-clean-{os.getpid()}-{index}" for index in range(2)]
    try:
        ip("netns", "add", hosts[0])
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        ip("netns", "add", hosts[1])
        ip("-n", hosts[0], "link", "add", LINK, "type", "veth", "peer", "name", LINK, "netns", hosts[1])
        for host, address in zip(hosts, ADDRESSES, strict=True):
            ip("-n", host, "address", "add", f"{address}/24", "dev", LINK)
            for link in ("lo", LINK):
                ip("-n", host, "link", "set", link, "up")
        yield functools.partial(join, hosts)
    finally:
        for host in hosts:
            subprocess.run(["ip", "netns", "delete", host], check=False, capture_output=True)


@two_ranks
@over(Setup(2), Setup(3))
def test_teardown_across_two_hosts(ranks, joining, setup):
    run = setup.trained()
    expected = masters(run.model)
    deepspeed_clean.release(run.engine, master=True)
    assert_weights(run.model, expected)


@two_ranks
@pytest.mark.parametrize("after", [False, True], ids=["before a collective", "during one"])
@pytest.mark.sample(1)
def test_the_link_is_cut_in_the_middle_of_the_gather(ranks, joining, after):
    in_small_messages()
    run = Setup(3).trained()
    trained, rank = weights(run.model), dist.get_rank()
    shards = [param.ds_tensor.cpu().clone() for param in run.model.parameters()]

    with (
        at_all_gather(3 * rank, lambda: ip("link", "set", LINK, "down"), after=after),
        within(2),
        pytest.raises(DeepSpeedCleanError, match="timeout of 2 s"),
    ):
        deepspeed_clean.release(run.engine, timeout=2)

    assert all(p.ds_tensor.cpu().equal(shard) for p, shard in zip(run.model.parameters(), shards, strict=True))
    with pytest.raises(NoWeightsError):
        run.model.state_dict()
    runner.from_all()
    ip("link", "set", LINK, "up")
    deepspeed_clean.release(run.model, timeout=120)
    assert_weights(run.model, trained)
