"""Gathering ZeRO-3 weights: a whole teardown, beside the usual loop and the hardware's limit. Needs a GPU."""

import argparse
import gc
import statistics

import deepspeed
import torch
import torch.distributed as dist

import deepspeed_clean

from benchmarks import tables
from benchmarks.timing import GIB, bandwidth, seconds
from benchmarks.trials import SIZES, start
from rig import ranks


def usual_loop(model, place):
    copies = []
    for param in model.parameters():
        with deepspeed.zero.GatheredParameters([param]):
            copies.append(param.detach().to("cpu" if place == "cpu" else param.device, copy=True))
    return copies


def both_ways(size, place):
    """GiB a second."""
    handles = start(size, stage=3, offload=False)
    weights = sum(param.ds_numel * param.element_size() for param in handles.model.parameters()) / GIB
    loop = seconds(lambda: usual_loop(handles.model, place))
    return weights / loop, weights / seconds(lambda: handles.engine.destroy(full=True, weights=place))


def limit():
    """One large all-gather, or on one rank a copy to pinned memory."""
    if dist.get_world_size() == 1:
        return bandwidth("device", "pinned") / GIB
    rows = torch.empty(dist.get_world_size(), GIB // 4 // dist.get_world_size(), dtype=torch.uint8, device="cuda")
    return 0.25 / min(seconds(lambda: dist.all_gather_into_tensor(rows, rows[dist.get_rank()])) for _ in range(3))


def medians(size, places, repeats):
    gc.unfreeze()
    deepspeed_clean.patch()
    both_ways("tiny", "cpu")
    found = [zip(*(both_ways(size, place) for _ in range(repeats)), strict=True) for place in places]
    return [list(map(statistics.median, each)) for each in found], limit()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="1B")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    arguments = parser.parse_args()
    if not ranks.HAS_GPU:
        raise SystemExit("This benchmark needs a CUDA device.")
    rows = [("Ranks", "To", "Teardown, GiB/s", "The loop, GiB/s", "Times as fast", "Limit, GiB/s")]
    for count in arguments.ranks:
        places = ["cpu", "device"][:count]
        found, most = ranks.run(medians, arguments.size, places, arguments.repeats, ranks=count)[0]
        for place, (loop, ours) in zip(places, found, strict=True):
            rows.append((count, f'`"{place}"`', *(f"{figure:.2f}" for figure in (ours, loop, ours / loop, most))))
    tables.save("gather", rows)


if __name__ == "__main__":
    main()
