"""How fast the heap of a healthy loop grows, with and without PyTorch's flight recorder."""

import functools
import os

from benchmarks import tables
from rig import measure, ranks
from rig.training import Setup

SPANS = (100, 2000, 500)


def join_with(entries, *arguments):
    os.environ["TORCH_FR_BUFFER_SIZE"] = str(entries)
    ranks.join(*arguments)


def bytes_per_step():
    run, found = Setup(2, "fp32").trained(steps=20, depth=1), []
    for steps in SPANS:
        start = measure.settled()
        run.train(steps)
        found.append(f"{(measure.settled() - start) / steps:.0f}")
    return found


if __name__ == "__main__":
    rows = [("Bytes a step", f"First {SPANS[0]} steps", f"Next {SPANS[1]:,}", f"Next {SPANS[2]}")]
    for name, entries in (("Flight recorder of 2,000 entries, the default", 2000), ("`TORCH_FR_BUFFER_SIZE=0`", 0)):
        rows.append((name, *ranks.run(bytes_per_step, joining=functools.partial(join_with, entries))[0]))
    tables.save("creep", rows)
