"""The leak tests' own measure does not depend on which thread the kernel runs first."""

import os
import threading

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


def test_a_joined_thread_is_not_counted_while_it_waits_for_a_core_to_exit(ranks):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    start = measure.resources()
    for _ in range(20):
        thread = threading.Thread(target=lambda: os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 10))
        thread.start()
        thread.join()
        assert measure.resources() == start
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    assert measure.resources()["threads"] == start["threads"] + 1
