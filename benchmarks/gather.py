"""Gathering ZeRO-3 weights to the host: a whole teardown, beside the usual loop and the bandwidth. Needs a GPU."""

import argparse
import gc
import statistics
import time

import deepspeed
import torch

import deepspeed_clean

from benchmarks import tables
from benchmarks.trials import SIZES, start
from rig import ranks

GIB = 2**30


def seconds(action):
    torch.distributed.barrier()
    torch.cuda.synchronize()
    started = time.perf_counter()
    result = action()
    torch.cuda.synchronize()
    elapsed = time.perf_counter() - started
    del result
    return elapsed


def usual_loop(model):
    copies = []
    for param in model.parameters():
        with deepspeed.zero.GatheredParameters([param]):
            copies.append(param.detach().cpu())
    return copies


def both_ways(size):
    """GiB a second."""
    handles = start(size, stage=3, offload=False)
    weights = sum(param.ds_numel * param.element_size() for param in handles.model.parameters()) / GIB
    loop = seconds(lambda: usual_loop(handles.model))
    return weights / loop, weights / seconds(lambda: handles.engine.destroy(full=True, weights="cpu"))


def medians(size, repeats):
    gc.unfreeze()
    deepspeed_clean.patch()
    loop, ours = map(statistics.median, zip(*(both_ways(size) for _ in range(repeats)), strict=True))
    return loop, ours, bandwidth(pinned=False), bandwidth(pinned=True)


def bandwidth(pinned):
    source, target = torch.ones(GIB, dtype=torch.uint8, device="cuda"), torch.ones(GIB, dtype=torch.uint8)
    target = target.pin_memory() if pinned else target
    return 1 / min(seconds(lambda: target.copy_(source)) for _ in range(3))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="1B")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    arguments = parser.parse_args()
    if not ranks.HAS_GPU:
        raise SystemExit("This benchmark needs a CUDA device.")
    rows = [("Ranks", "Teardown, GiB/s", "Over the loop", "Copy to pageable memory, GiB/s", "To pinned memory")]
    for count in arguments.ranks:
        loop, ours, *copies = ranks.run(medians, arguments.size, arguments.repeats, ranks=count)[0]
        rows.append((count, *(f"{figure:.1f}" for figure in (ours, ours / loop, *copies))))
    tables.save("gather", rows)


if __name__ == "__main__":
    main()
