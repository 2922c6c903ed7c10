"""The time of a full teardown against the number of parameter tensors.

The two sizes take turns, so that both meet the same load on the machine. Each turn has a fresh process, and so a heap
of its own size.
"""

import argparse
import gc
import statistics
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


def warmed_up(stage, tensors):
    gc.unfreeze()
    deepspeed_clean.patch()
    seconds(stage, 10)
    return seconds(stage, tensors)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("stage", type=int, choices=(2, 3))
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    pairs = []
    for _ in range(arguments.repeats):
        pairs.append([ranks.run(warmed_up, arguments.stage, tensors)[0] for tensors in (1_000, 10_000)])
        print(", ".join(f"{1000 * each:.0f} ms" for each in pairs[-1]), flush=True)
    for name, choose in (("fastest", min), ("median", statistics.median)):
        few, many = map(choose, zip(*pairs, strict=True))
        print(f"{name}: {1000 * few:.0f} ms for 1,000, {1000 * many:.0f} ms for 10,000: {many / few:.1f} times")


if __name__ == "__main__":
    main()
