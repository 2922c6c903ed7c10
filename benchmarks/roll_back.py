"""Going back to a snapshot, beside ending the engine and starting another, and beside a plain copy."""

import argparse
import statistics

import deepspeed
import torch

import deepspeed_clean

from benchmarks import tables
from benchmarks.live_weights import seconds
from benchmarks.trials import SIZES, config_for, start
from rig import ranks
from rig.training import device


def medians(size, stage, place, repeats):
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

    point = deepspeed_clean.snapshot(handles.engine, device=place)
    restoring, rebuilding = after_an_edit(point.restore), after_an_edit(rebuild)
    target = torch.ones(point.nbytes, dtype=torch.uint8, device=device())
    source = target.to("cpu", copy=True) if place == "cpu" else target.clone()
    source = source.pin_memory() if source.device != target.device else source
    copying = statistics.median(seconds(lambda: target.copy_(source)) for _ in range(repeats))
    return point.nbytes, restoring, rebuilding, copying


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="1B" if ranks.HAS_GPU else "100M")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    rows = [
        ("Stage", "Kept on", "MiB", "Restore, seconds", "Times as fast as a new engine", "Share of a copy's speed")
    ]
    for stage in (2, 3):
        for place in ("device", "cpu") if ranks.HAS_GPU else ("cpu",):
            nbytes, ours, rebuilding, copying = ranks.run(medians, arguments.size, stage, place, arguments.repeats)[0]
            ratios = f"{rebuilding / ours:.1f}", f"{copying / ours:.2f}"
            rows.append((f"ZeRO-{stage}", place, f"{nbytes / 2**20:,.0f}", f"{ours:.3f}", *ratios))
    tables.save("roll-back", rows)


if __name__ == "__main__":
    main()
