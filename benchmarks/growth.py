"""How much a process grows with each engine: after full teardown, and with no `destroy()` at all.

Growth is in live bytes (heap, device and pinned) after a collection. Each row has a process of its own.
"""

import argparse
import os
import runpy

import deepspeed_clean
from deepspeed_clean.reports import format_table

from support import measure, ranks
from support.examples import EXAMPLES
from support.training import Setup


def kib_per_engine(cycle, engines):
    cycle()
    start = measure.settled()
    for _ in range(engines):
        cycle()
    return f"{(measure.settled() - start) / engines / 1024:,.1f}"


def torn_down(stage):
    deepspeed_clean.patch()

    def cycle():
        Setup(stage).trained(steps=1).engine.destroy(full=True)

    return [kib_per_engine(cycle, engines) for engines in (20, 100, 100)]


def dropped(stage, patched, engines):
    if patched:
        deepspeed_clean.patch()
    sweep = runpy.run_path(str(EXAMPLES / "sweep_without_destroy.py"))
    template = sweep["build_model"]("small")
    return kib_per_engine(lambda: sweep["trial"](template, stage), engines)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("loop", choices=("teardown", "dropped"))
    if parser.parse_args().loop == "teardown":
        rows = [("KiB per engine", "first 20", "next 100", "next 100")]
        rows += [(f"ZeRO-{stage}", *ranks.run(torn_down, stage)[0]) for stage in (2, 3)]
    else:
        rows = [("KiB per engine", "stock", "patched")]
        for stage in (1, 2, 3):
            rows.append((f"ZeRO-{stage}", *ranks.run(dropped, stage, False, 3), *ranks.run(dropped, stage, True, 10)))
    print(f"TORCH_FR_BUFFER_SIZE={os.environ.get('TORCH_FR_BUFFER_SIZE', 'default')}")
    print(format_table(rows))


if __name__ == "__main__":
    main()
