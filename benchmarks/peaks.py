"""The peak that `watch` reports for frozen layers which two branches share under ZeRO-3 (DeepSpeed issue 8481)."""

import statistics

import torch

import deepspeed_clean

from benchmarks import tables
from benchmarks.timing import seconds
from rig import branches, ranks
from rig.measure import MIB
from rig.training import device, step

WIDTH = 2048 if ranks.HAS_GPU else 512


def row(patched):
    if patched:
        deepspeed_clean.patch()
    engine = branches.SETUP.start(branches.Branches(True, False, 2, WIDTH)).engine

    def train():
        engine.backward(engine(torch.ones(4, WIDTH, device=device(), dtype=torch.bfloat16)))
        step(engine)

    train()
    if ranks.HAS_GPU:
        torch.cuda.reset_peak_memory_stats()
    with deepspeed_clean.watch(engine) as watch:
        for _ in range(4):
            train()
    (peak,) = watch.report().peaks
    sizes = peak.nbytes, peak.roles.get("gathered_parameters", 0), peak.allowed["gathered_parameters"]
    time = statistics.median(seconds(train) for _ in range(9))
    return "`patch()`" if patched else "Stock", peak.phase, *(f"{n / MIB:.0f}" for n in sizes), f"{1000 * time:.0f}"


if __name__ == "__main__":
    rows = [ranks.run(row, patched, ranks=2)[0] for patched in (False, True)]
    tables.save("peaks", [("", "Phase", "Peak, MiB", "Of that, gathered", "Allowed", "Step, ms"), *rows])
