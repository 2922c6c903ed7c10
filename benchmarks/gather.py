"""Gathering ZeRO-3 weights to the host: a whole teardown, beside the usual loop and the bandwidth. Needs a GPU."""

import argparse
import gc
import statistics
import tempfile
import time

import deepspeed
import torch

import deepspeed_clean

from support import ranks
from trials import SIZES, start

GIB = 2**30


def seconds(action):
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


def bandwidth(pinned):
    source, target = torch.ones(GIB, dtype=torch.uint8, device="cuda"), torch.ones(GIB, dtype=torch.uint8)
    target = target.pin_memory() if pinned else target
    return 1 / min(seconds(lambda: target.copy_(source)) for _ in range(3))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="1B")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        ranks.join(0, 1, folder)
        gc.unfreeze()
        deepspeed_clean.patch()
        runs = [both_ways(arguments.size) for _ in range(arguments.repeats)]
        loop, ours = map(statistics.median, zip(*runs, strict=True))
        print(f"loop {loop:.2f} GiB/s, teardown {ours:.2f} GiB/s: {ours / loop:.1f} times as fast")
        for name, rate in (("pageable memory that is resident", bandwidth(False)), ("pinned memory", bandwidth(True))):
            print(f"a copy into {name}: {rate:.1f} GiB/s, of which the teardown reaches {ours / rate:.0%}")
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
