"""How much a process grows with each engine: after full teardown, and with no `destroy()` at all.

Growth is in live bytes (heap, device and pinned) after a collection. Each row has a process of its own.
"""

import os
import runpy

import deepspeed_clean

from benchmarks import tables
from rig import measure, ranks
from rig.examples import EXAMPLES
from rig.training import Setup


def kib_per_engine(cycle, engines):
    cycle()
    start = measure.settled()
    for _ in range(engines):
        cycle()
    return f"{(measure.settled() - start) / engines / 1024:,.1f}"


def torn_down(stage, counts):
    deepspeed_clean.patch()

    def cycle():
        Setup(stage).trained(steps=1).engine.destroy(full=True)

    return [kib_per_engine(cycle, engines) for engines in counts]


def dropped(stage, patched, engines):
    if patched:
        deepspeed_clean.patch()
    sweep = runpy.run_path(str(EXAMPLES / "sweep_without_destroy.py"))
    template = sweep["build_model"]("small")
    return kib_per_engine(lambda: sweep["trial"](template, stage), engines)


def without_flight_recorder(*arguments):
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
    ranks.join(*arguments)


def main():
    rows = [("KiB per engine", "First 20 engines", "Next 100", "Next 100", "First 20, flight recorder off")]
    for stage in (2, 3):
        unrecorded = ranks.run(torn_down, stage, [20], joining=without_flight_recorder)[0]
        rows.append((f"ZeRO-{stage}", *ranks.run(torn_down, stage, [20, 100, 100])[0], *unrecorded))
    tables.save("growth", rows)
    rows = [("KiB per engine", "Stock", "`patch()`", "`patch()`, flight recorder off")]
    for stage in (1, 2, 3):
        stock, patched = ranks.run(dropped, stage, False, 3), ranks.run(dropped, stage, True, 10)
        unrecorded = ranks.run(dropped, stage, True, 10, joining=without_flight_recorder)
        rows.append((f"ZeRO-{stage}", *stock, *patched, *unrecorded))
    tables.save("dropped", rows)


if __name__ == "__main__":
    main()
