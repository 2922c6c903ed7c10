"""Going back to a snapshot, beside ending the engine and starting another, and beside a plain copy."""

import argparse
import statistics

import deepspeed
import torch

import deepspeed_clean

from benchmarks import tables
from benchmarks.timing import bandwidth, seconds
from benchmarks.trials import SIZES, config_for, start
from rig import ranks
from rig.training import device


def medians(size, stage, repeats):
    deepspeed_clean.patch()
    handles = start(size, stage, offload=False)
    weights = dict(deepspeed_clean.iter_weights(handles.engine, device="cpu"))
    tokens = torch.zeros(1, 4, dtype=torch.int64, device=device())

    def after_an_edit(go_back):
        times = []
        for _ in range(repeats):
            handles.engine.backward(handles.engine(tokens, labels=tokens).loss)
            handles.engine.step()
            times.append(seconds(go_back))
        return statistics.median(times)

    def rebuild():
        handles.engine.destroy(full=True)
        handles.model.load_state_dict(weights)
        optimizer, config = torch.optim.AdamW(handles.model.parameters(), fused=True), config_for(size, stage, False)
        handles.engine = deepspeed.initialize(model=handles.model, optimizer=optimizer, config=config)[0]

    def restoring(place):
        point = deepspeed_clean.snapshot(handles.engine, device=place)
        copying = bandwidth("pinned" if place == "cpu" and ranks.HAS_GPU else "device", "device")
        return place, point.nbytes, after_an_edit(point.restore), point.nbytes / copying

    found = list(map(restoring, ("device", "cpu") if ranks.HAS_GPU else ("cpu",))), after_an_edit(rebuild)
    handles.engine.destroy(full=True, weights="discard")
    return found


def both_stages(size, repeats):
    return {stage: medians(size, stage, repeats) for stage in (2, 3)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="1.6B" if ranks.HAS_GPU else "100M")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    rows = [
        ("Stage", "Kept on", "MiB", "Restore, seconds", "Times as fast as a new engine", "Share of a copy's speed")
    ]
    for stage, (found, rebuilding) in ranks.run(both_stages, arguments.size, arguments.repeats)[0].items():
        for place, nbytes, ours, copying in found:
            ratios = f"{rebuilding / ours:.1f}", f"{copying / ours:.2f}"
            rows.append((f"ZeRO-{stage}", place, f"{nbytes / 2**20:,.0f}", f"{ours:.3f}", *ratios))
    tables.save("roll-back", rows)


if __name__ == "__main__":
    main()
