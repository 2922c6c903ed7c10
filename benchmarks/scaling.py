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

from benchmarks import tables
from rig import ranks
from rig.training import Setup, device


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
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    rows = [("Medians", "1,000 parameter tensors", "10,000", "Ratio", "Ratio of the fastest")]
    for stage in (2, 3):
        pairs = [[ranks.run(warmed_up, stage, tensors)[0] for tensors in (1_000, 10_000)] for _ in range(repeats)]
        few, many = zip(*pairs, strict=True)
        medians = statistics.median(few), statistics.median(many)
        ratios = f"{medians[1] / medians[0]:.1f}", f"{min(many) / min(few):.1f}"
        rows.append((f"ZeRO-{stage}", *(f"{1000 * each:,.0f} ms" for each in medians), *ratios))
    tables.save("scaling", rows)


if __name__ == "__main__":
    main()
