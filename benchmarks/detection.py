"""How soon `watch()` finds a planted leak, and the longest that it pauses training, with transformers imported."""

import gc
import time
from itertools import pairwise

import transformers.trainer  # noqa: F401 - its objects make each search of the heap slower

from benchmarks import tables
from rig import ranks
from rig.planted import Cycle, block, watched
from rig.training import Setup

# What each does after a step, to a list that lasts; and how many steps to run.
LEAKS = {
    "none": (lambda kept, number: None, 400),
    "a tensor at every step": (lambda kept, number: kept.append(block()), 100),
    "a cycle at every step": (lambda kept, number: Cycle(block()), 100),
    "bytes at every step": (lambda kept, number: kept.append(bytearray(2**20)), 100),
    "a tensor at every 20th step": (lambda kept, number: number % 20 or kept.append(block()), 400),
}


def follow(name):
    leak, steps = LEAKS[name]
    engine, kept, times = Setup(2).start().engine, [], []
    gc.unfreeze()
    gc.disable()

    def after_step(number):
        leak(kept, number)
        times.append(time.perf_counter())

    report, _ = watched(engine, steps, after_step=after_step)
    found = str(report.findings[0].step) if report.findings else ""
    return name, report.verdict, found, f"{max(later - earlier for earlier, later in pairwise(times)):.1f}"


def main():
    rows = [ranks.run(follow, name)[0] for name in LEAKS]
    tables.save("detection", [("Leak", "Verdict", "Found at step", "Longest step, s"), *rows])


if __name__ == "__main__":
    main()
