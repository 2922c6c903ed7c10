"""What a teardown leaves on a GPU and its host."""

import time
from typing import NamedTuple

import torch

import deepspeed_clean

from . import measure

# 521 MiB in 16 bits. PyTorch's allocator by itself packs tensors of this size, 8 MiB, badly.
LARGE = {"width": 2048, "depth": 64}


class Left(NamedTuple):
    device_weights: int
    host_weights: int
    allocated: int
    reserved: int
    pinned: int  # This one and the next: since before the model was made.
    rss: int
    peak: int  # Above the level just before the teardown.
    seconds: float


def after(setup, tear_down):
    """Train, tear down with every handle held, and measure."""
    # CUDA loads kernels into host memory when they are first used, so the start is taken after a small run.
    warm = setup.trained(width=LARGE["width"], depth=2)
    tear_down(warm)
    deepspeed_clean.release(warm.engine, weights="discard")
    del warm
    measure.settled()
    rss, pinned = measure.trimmed_rss(), measure.pinned()

    run = setup.trained(**LARGE)
    torch.cuda.synchronize()
    level = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    tear_down(run)
    seconds = time.perf_counter() - started

    tensors = [*(getattr(param, "ds_tensor", param) for param in run.model.parameters()), *run.model.buffers()]
    return Left(
        device_weights=measure.size_of(tensor for tensor in tensors if tensor.is_cuda),
        host_weights=measure.size_of(tensor for tensor in tensors if not tensor.is_cuda),
        allocated=torch.cuda.memory_allocated(),
        reserved=torch.cuda.memory_reserved(),
        pinned=measure.pinned() - pinned,
        rss=measure.rss() - rss,
        peak=torch.cuda.max_memory_allocated() - level,
        seconds=seconds,
    )
