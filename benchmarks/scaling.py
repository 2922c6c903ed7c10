"""The time of a full teardown against the number of parameter tensors."""

import argparse
import gc
import statistics
import tempfile
import time

import torch
from torch import nn

import deepspeed_clean

from support import ranks
from support.training import Setup, device


def seconds(stage, tensors):
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(tensors // 2)))
    engine = Setup(stage, "fp32", zero={"stage3_param_persistence_threshold": 0}).start(model).engine
    engine.backward(loss := engine(torch.ones(1, 16, device=device())).sum())
    engine.step()
    gc.collect()
    started = time.perf_counter()
    engine.destroy(full=True)
    del loss
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("stage", type=int, choices=(2, 3))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        ranks.join(0, 1, folder)
        gc.unfreeze()
        torch.set_num_threads(1)
        deepspeed_clean.patch()
        # The small model comes first: after the large one its teardown would have a larger heap to trim.
        few, many = (
            statistics.median(seconds(arguments.stage, tensors) for _ in range(arguments.repeats))
            for tensors in (1_000, 10_000)
        )
        print(f"{1000 * few:.0f} ms for 1,000 tensors, {1000 * many:.0f} ms for 10,000: {many / few:.1f} times")
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
