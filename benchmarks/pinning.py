"""Offloading to pinned memory in four ways: the start, the memory, a step and the teardown. Needs a GPU."""

import argparse
import functools
import os
import statistics

import torch
from deepspeed.accelerator import get_accelerator

import deepspeed_clean

from benchmarks import tables
from benchmarks.timing import seconds
from rig import measure, ranks
from rig.training import Setup, device

SIZE = {"width": 3000, "depth": 60}  # 0.55 billion parameters.
HEADINGS = (
    "Stage",
    "Pinning",
    "`initialize`, s",
    "Pinned over asked",
    "Host MiB",
    "Step, s",
    "Losses",
    "Teardown, s",
    "MiB left",
)
OURS = "`patch()`"
WAYS = {
    "Stock": {},
    "`pinned_use_cuda_host_register`": {
        "PYTORCH_CUDA_ALLOC_CONF": "pinned_use_cuda_host_register:True,pinned_num_register_threads:8"
    },
    "`DS_PIN_MEMORY_BACKEND=native`": {"DS_PIN_MEMORY_BACKEND": "native"},
    OURS: {},
}


def join_with(way, rank, world, folder):
    os.environ.update(WAYS[way])
    if settings := WAYS[way].get("PYTORCH_CUDA_ALLOC_CONF"):  # PyTorch may have read the variable already.
        torch._C._accelerator_setAllocatorSettings(settings)
    torch.set_num_threads(len(os.sched_getaffinity(0)) // world)
    ranks.join(rank, world, folder)


def one_engine(stage, way, steps):
    zero = {"overlap_comm": True, "reduce_bucket_size": 5 * 10**7, "allgather_bucket_size": 5 * 10**7}
    setup = Setup(stage, offload="both" if stage == 3 else "optimizer", optimizer="native", zero=zero)
    deepspeed_clean.patch(skip="pinned_buffers" if way == "Stock" else ())
    setup.trained().engine.destroy(full=True)  # It loads the operators and the kernels.
    with device():
        model = setup.model(**SIZE)

    runs, losses, before = [], [], measure.trimmed_rss()
    starting = seconds(lambda: runs.append(setup.start(model)))
    stepping = statistics.median([seconds(lambda: losses.extend(runs[0].train(1))) for _ in range(steps + 2)][2:])
    asked, pinned = in_pinned_tensors(), measure.pinned()
    host = measure.trimmed_rss() - before
    ending = seconds(lambda: runs[0].engine.destroy(full=True))
    left = measure.rss() - before - measure.size_of(param for param in model.parameters() if param.is_cpu)
    return starting, pinned / asked if pinned > asked / 2 else None, host, stepping, losses, ending, left


def in_pinned_tensors():
    tensors = (found for found in measure.tensors() if found.is_cpu and get_accelerator().is_pinned(found))
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


def row(stage, way, found, stock):
    start, pinned, host, step, losses, end, left = found
    return (
        f"ZeRO-{stage}",
        way,
        f"{start:.2f} ({start / stock[0]:.2f})",
        f"{pinned:.3f}" if pinned else "-",
        f"{host / measure.MIB:,.0f}",
        f"{step:.3f} ({step / stock[3]:.3f})",
        "identical" if losses == stock[4][: len(losses)] else "DIFFERENT",
        f"{end:.2f} ({end / stock[5]:.2f})",
        f"{left / measure.MIB:,.0f}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--stages", type=int, nargs="+", default=[2, 3])
    parser.add_argument("--steps", type=int, default=7)
    arguments = parser.parse_args()
    rows = [HEADINGS]
    for stage in arguments.stages:
        found = {}
        for way in WAYS if arguments.ranks == 1 else ("Stock", OURS):
            steps, joining = arguments.steps if way in ("Stock", OURS) else 3, functools.partial(join_with, way)
            found[way] = ranks.run(one_engine, stage, way, steps, ranks=arguments.ranks, joining=joining)[0]
            rows.append(row(stage, way, found[way], found["Stock"]))
    tables.save("pinning", rows, f"{arguments.ranks}-ranks" * (arguments.ranks > 1))


if __name__ == "__main__":
    main()
