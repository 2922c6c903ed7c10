"""The native helper against the Python path, on a GPU. Each time is the best of nine alternating runs."""

import functools
import gc
import random
import time

import torch

import deepspeed_clean
from deepspeed_clean.memory import allocator, native

from benchmarks import tables

OWNERS = 1000


def fragment(blocks):
    """Allocate this many blocks and free every third. Returns the others."""
    rng = random.Random(0)
    sizes = [rng.randrange(2**20, 2**23) if rng.random() < 0.002 else rng.randrange(512, 2**15) for _ in range(blocks)]
    tensors = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes]
    del tensors[::3]
    return tensors


def best_milliseconds(calls):
    times = {name: [] for name in calls}
    for _ in range(9):
        for name, call in calls.items():
            started = time.perf_counter()
            call()
            times[name].append(1000 * (time.perf_counter() - started))
    return {name: min(found) for name, found in times.items()}


def measure(helper, blocks):
    live = fragment(blocks)
    addresses = [tensor.data_ptr() for tensor in random.Random(0).sample(live, OWNERS)]
    read, segments = functools.partial(allocator.read, addresses=addresses), deepspeed_clean.segments
    assert read(helper, 0) == read(None, 0)
    gc.collect()
    pairs = {
        f"sum and join {OWNERS:,} owners": (lambda: read(None, 0), lambda: read(helper, 0)),
        # No segment is on device -1, so this is the part that PyTorch's own code takes.
        "of that, the snapshot": (lambda: torch.cuda.memory_snapshot(include_traces=False), lambda: read(helper, -1)),
        "segments(owners=False)": tuple(functools.partial(segments, owners=False, native=n) for n in (False, True)),
        "segments()": tuple(functools.partial(segments, native=n) for n in (False, True)),
    }
    count = sum(len(segment["blocks"]) for segment in torch.cuda.memory_snapshot())
    for name, (python, compiled) in pairs.items():
        slow, fast = best_milliseconds({"python": python, "native": compiled}).values()
        yield f"{count:,} blocks: {name}", f"{slow:.2f}", f"{fast:.2f}", f"{slow / fast:.1f}"


def main():
    helper = native.helper(build=True)
    if isinstance(helper, str):
        raise SystemExit(helper)
    rows = [("", "Python, ms", "Native, ms", "Ratio")]
    for blocks in (10_000, 100_000):
        rows += measure(helper, blocks)
        torch.cuda.empty_cache()
    tables.save("segments", rows)


if __name__ == "__main__":
    main()
