"""Timing work on every rank and on the GPU, and the speeds that no copy can beat."""

import time

import torch
import torch.distributed as dist

from rig import ranks
from rig.training import device

GIB = 2**30


def seconds(action):
    """Until the slowest rank has finished. Freeing the result is not counted."""
    _wait()
    started = time.perf_counter()
    result = action()
    _wait()
    elapsed = time.perf_counter() - started
    del result
    return elapsed


def _wait():
    if ranks.HAS_GPU:
        torch.cuda.synchronize()
    if dist.get_world_size() > 1:
        dist.barrier()


def bandwidth(source, target):
    """Bytes a second of a plain `copy_` between "device", "pinned" and "cpu", into pages that exist."""
    out_of, into = (
        torch.ones(
            GIB, dtype=torch.uint8, device=device() if place == "device" else "cpu", pin_memory=place == "pinned"
        )
        for place in (source, target)
    )
    return GIB / min(seconds(lambda: into.copy_(out_of)) for _ in range(3))
