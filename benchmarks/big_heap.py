"""What the searches of the heap cost beside a data set of five million Python objects."""

import gc
import sys
import threading
import time
import types

import torch

import deepspeed_clean
from deepspeed_clean.diagnose import by_segment

from benchmarks import tables
from rig import measure, ranks
from rig.training import Setup

OBJECTS = 5_000_000


def cost_of(action):
    """Seconds, the MiB by which the process grew meanwhile, and the result."""
    start, levels, done = measure.trimmed_rss(), [], threading.Event()

    def sample():
        while not done.wait(0.01):
            levels.append(measure.rss())

    (thread := threading.Thread(target=sample)).start()
    started = time.perf_counter()
    result = action()
    elapsed = time.perf_counter() - started
    done.set()
    thread.join()
    return f"{elapsed:.1f}", f"{(max(levels, default=start) - start) / measure.MIB:.0f}", result


def rows():
    gc.unfreeze()
    deepspeed_clean.patch()
    sys.modules["train"] = train = types.ModuleType("train")
    runs = [Setup(2).trained() for _ in range(2)]
    gc.disable()
    train.data = [[row] for row in range(OBJECTS)]
    gc.enable()
    found = [("`gc.collect()`, for comparison", *cost_of(gc.collect)[:2], "")]

    def teardown(run):
        return run.engine.destroy(full=True).survivors[0].holder or "none in time"

    def master(run):
        return run.engine.optimizer.single_partition_of_fp32_groups[0].detach()

    train.kept = {"best": [master(runs[0])]}
    found.append(("Teardown, one survivor in a variable", *cost_of(lambda: teardown(runs[0]))))
    train.data[OBJECTS // 2].append(master(runs[1]))
    found.append(("Teardown, one survivor inside the data set", *cost_of(lambda: teardown(runs[1]))))
    train.kept = torch.ones(9)
    found.append(("`find_holders`", *cost_of(lambda: deepspeed_clean.find_holders(train.kept).holders[0].path)))
    return [*found, ("The search for owners in `segments()`", *cost_of(by_segment._entries)[:2], "")]


if __name__ == "__main__":
    tables.save("big-heap", [("", "Seconds", "MiB", "Holder named"), *ranks.run(rows)[0]])
