"""The leak tests' own measure does not depend on which thread the kernel runs first."""

import os

import psutil
import torch
import torch.distributed as dist

from rig import measure
from rig.setups import two_ranks


@two_ranks
def test_a_finished_collective_is_not_counted_while_gloos_worker_waits_for_a_core(ranks):
    group, core = dist.new_group(backend="gloo"), min(os.sched_getaffinity(0))
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, {core})
        if psutil.Process(thread.id).name() == "pt_gloo_runloop":
            os.setpriority(os.PRIO_PROCESS, thread.id, 10)
    start = measure.settled()
    for _ in range(10):
        dist.all_reduce(torch.ones(measure.MIB), group=group)
        assert measure.live() - start < measure.MIB
