"""How long `find_holders` takes for each planted holder, in a process that has imported transformers.

No search ends early: each walks the whole heap, in case there is another holder.
"""

import gc
import statistics
import sys
import time
import types

import transformers.trainer  # noqa: F401 - its objects make each search of the heap slower

from benchmarks import tables
from rig import holders


def main():
    times = []
    for plant, path in holders.PLANTED:
        sys.modules["train"] = train = types.ModuleType("train")
        started = time.perf_counter()
        assert holders.holders_after(plant, train) == [path]
        times.append(time.perf_counter() - started)
    row = f"{len(gc.get_objects()):,}", len(times), f"{statistics.median(times):.2f}", f"{max(times):.2f}"
    tables.save("holders", [("Objects", "Holders named", "Median, s", "Longest, s"), row])


if __name__ == "__main__":
    main()
