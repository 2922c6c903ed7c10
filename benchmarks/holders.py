"""How long `find_holders` takes for each of the tests' planted holders, in a process that has imported transformers.

No search ends early: each walks the whole heap, in case there is another holder.
"""

import gc
import statistics
import sys
import time
import types

import test_holders
import transformers.trainer


def main():
    times = []
    for plant, path in test_holders.PLANTED:
        sys.modules["train"] = train = types.ModuleType("train")
        started = time.perf_counter()
        assert test_holders.holders_after(plant, train) == [path]
        times.append(time.perf_counter() - started)
    print(f"transformers {transformers.__version__}, {len(gc.get_objects()):,} objects, {len(times)} holders named")
    print(f"median {statistics.median(times):.2f} s, longest {max(times):.2f} s")


if __name__ == "__main__":
    main()
