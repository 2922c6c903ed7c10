"""The sweep that never calls `destroy()`, with `patch()`, at the size of GPT-2 XL. It needs 50 GiB of host memory.

It reads the MiB in use after each engine and a collection. The pinned figure includes PyTorch's cache.
"""

import argparse
import functools
import gc
import os
import runpy
from itertools import pairwise

import torch

import deepspeed_clean

from benchmarks import tables
from rig import measure, ranks
from rig.examples import EXAMPLES


def sweep(stage, size, engines):
    torch.set_num_threads(6)
    deepspeed_clean.patch()
    example = runpy.run_path(str(EXAMPLES / "sweep_without_destroy.py"))
    template, used = example["build_model"](size), []
    for _ in range(engines):
        example["trial"](template, stage)
        gc.collect()
        used.append([n / measure.MIB for n in (torch.cuda.memory_allocated(), measure.pinned(), measure.heap())])
    device, pinned, heap = zip(*used, strict=True)
    levels = (", ".join(dict.fromkeys(f"{mib:,.2f}" for mib in each)) for each in (device, pinned))
    return f"ZeRO-{stage}", *levels, ", ".join(f"{later - earlier:.2f}" for earlier, later in pairwise(heap))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stages", type=int, nargs="+", choices=(1, 2, 3), default=[1, 2, 3])
    parser.add_argument("--engines", type=int, default=4)
    parser.add_argument("--size", choices=("small", "gpt2-xl"), default="gpt2-xl")
    parser.add_argument(
        "--backend", choices=("nccl", "gloo"), default=ranks.BACKEND, help="gloo leaves NCCL out of the heap figure"
    )
    arguments = parser.parse_args()
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
    joining = functools.partial(ranks.join, backend=arguments.backend)
    rows = [ranks.run(sweep, each, arguments.size, arguments.engines, joining=joining)[0] for each in arguments.stages]
    tables.save(
        "sweep", [("MiB", "Device", "Pinned cache", "Heap growth by each later engine"), *rows], arguments.backend
    )


if __name__ == "__main__":
    main()
