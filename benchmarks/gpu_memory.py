"""What stays in use on a GPU and its host after the stock recipe, and after a full teardown, with every handle held.

Each measurement has a process of its own. Sizes are multiples of the model's weights.
"""

import gc

import torch

import deepspeed_clean
from deepspeed_clean.reports import format_table

from support import gpu, ranks
from support.training import Setup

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
    columns = ("allocated", "reserved", "pinned", "rss", "peak")
    rows = [("configuration", "teardown", *columns)]
    for name, setup in SETUPS.items():
        for tear_down in (stock, full):
            (left,) = ranks.run(gpu.after, setup, tear_down)
            size = left.device_weights + left.host_weights
            rows.append((name, tear_down.__name__, *(f"{getattr(left, column) / size:.2f}" for column in columns)))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {size / 2**20:.0f} MiB of weights")
    print(format_table(rows))


if __name__ == "__main__":
    main()
