"""What `watch()` or `patch()` adds to a step of 100 ms, in alternating runs, with transformers imported.

A step is that of a real engine on a small model, and then a sleep. So none of the cost hides behind a GPU's work, and
the noise of a long computation does not drown it. Each run starts a new watch, and includes its close looks.
"""

import argparse
import contextlib
import gc
import time
from itertools import islice

import numpy
import transformers.trainer  # noqa: F401 - its objects make each search of the heap slower

import deepspeed_clean

from benchmarks import tables
from rig import ranks
from rig.training import Setup

STEP_SECONDS = 0.1


def seconds(run, steps, pause, block=contextlib.nullcontext):
    """The mean time of a step."""
    started = time.perf_counter()
    with block():
        for _ in range(steps):
            run.train(1)
            time.sleep(pause)
    return (time.perf_counter() - started) / steps


def on_a_new_engine(stage, steps, pause, patched=False):
    if patched:
        deepspeed_clean.patch()
    run = Setup(stage).trained(depth=12, steps=3)
    gc.collect()
    mean = seconds(run, steps, pause)
    deepspeed_clean.release(run.engine)
    deepspeed_clean.unpatch()
    return mean


def pairs(subject, stage, steps, pause):
    """The time without and with. Engines differ a little, so `watch` uses one; `patch` changes an engine for good."""
    while subject == "patch":
        yield on_a_new_engine(stage, steps, pause), on_a_new_engine(stage, steps, pause, patched=True)
    run = Setup(stage).trained(depth=12, steps=3)
    while True:
        yield seconds(run, steps, pause), seconds(run, steps, pause, lambda: deepspeed_clean.watch(run.engine))


def added(subject, stage, steps, count):
    gc.unfreeze()
    pause = max(STEP_SECONDS - on_a_new_engine(stage, 50, 0), 0)
    ratios = [other / plain for plain, other in islice(pairs(subject, stage, steps, pause), count)]
    low, median, high = (100 * (ratio - 1) for ratio in numpy.percentile(ratios, (25, 50, 75)))
    return f"{median:.1f}% ({low:.1f} to {high:.1f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--pairs", type=int, default=11)
    arguments = parser.parse_args()
    rows = [("", "ZeRO-2", "ZeRO-3")]
    for subject in ("patch", "watch"):
        cells = (ranks.run(added, subject, stage, arguments.steps, arguments.pairs)[0] for stage in (2, 3))
        rows.append((f"`{subject}`", *cells))
    tables.save("overhead", rows)


if __name__ == "__main__":
    main()
