"""The sweep that never calls `destroy()`, with `patch()`, at the size of GPT-2 XL. It needs 50 GiB of host memory.

After each engine and a collection it prints the MiB in use. The pinned figure includes PyTorch's cache of such memory.
"""

import argparse
import gc
import runpy
import tempfile
import time

import torch

import deepspeed_clean

from support import measure, ranks
from support.examples import EXAMPLES


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("stage", type=int, choices=(1, 2, 3))
    parser.add_argument("--engines", type=int, default=5)
    parser.add_argument("--size", choices=("small", "gpt2-xl"), default="gpt2-xl")
    parser.add_argument(
        "--backend", choices=("nccl", "gloo"), default=ranks.BACKEND, help="gloo leaves NCCL out of the heap figure"
    )
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        ranks.join(0, 1, folder, arguments.backend)
        torch.set_num_threads(6)
        deepspeed_clean.patch()
        sweep = runpy.run_path(str(EXAMPLES / "sweep_without_destroy.py"))
        template = sweep["build_model"](arguments.size)
        print(f"ZeRO-{arguments.stage}, {measure.size_of(template.parameters()) / measure.MIB:,.2f} MiB of weights")
        for number in range(1, arguments.engines + 1):
            started = time.perf_counter()
            sweep["trial"](template, arguments.stage)
            gc.collect()
            used = {"device": torch.cuda.memory_allocated(), "pinned": measure.pinned(), "heap": measure.heap()}
            listing = ", ".join(f"{name} {nbytes / measure.MIB:,.2f}" for name, nbytes in used.items())
            print(f"engine {number}: {listing} ({time.perf_counter() - started:.0f} s)", flush=True)
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
