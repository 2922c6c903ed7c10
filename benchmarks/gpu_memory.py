"""What stays in use on a GPU and its host after the stock recipe, and after a full teardown, with every handle held.

Each measurement has a process of its own. Sizes are multiples of the model's weights.
"""

import gc

import torch

import deepspeed_clean

from benchmarks import tables
from rig import gpu, ranks
from rig.training import Setup

SETUPS = {
    "ZeRO-0": Setup(0),
    "ZeRO-2": Setup(2),
    "ZeRO-2, optimizer offload": Setup(2, offload="optimizer", optimizer="native"),
    "ZeRO-3": Setup(3),
    "ZeRO-3, both offloads": Setup(3, offload="both", optimizer="native"),
}


def stock(run):
    run.engine.destroy()
    gc.collect()
    torch.cuda.empty_cache()


def full(run):
    deepspeed_clean.release(run.engine)


def main():
    if not ranks.HAS_GPU:
        raise SystemExit("This benchmark needs a CUDA device.")
    columns = ("allocated", "reserved", "pinned", "rss")
    rows = [("Stock; full", *columns)]
    for name, setup in SETUPS.items():
        both = [ranks.run(gpu.after, setup, tear_down)[0] for tear_down in (stock, full)]
        size = both[1].device_weights + both[1].host_weights
        rows.append((name, *("; ".join(f"{getattr(each, c) / size:.2f}" for each in both) for c in columns)))
    tables.save("held", rows)


if __name__ == "__main__":
    main()
