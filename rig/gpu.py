"""What a call leaves on a GPU and its host, and what other libraries put there."""

import ctypes
import os
import time
from typing import NamedTuple

import pytest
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


def in_driver():
    """The GPU memory that NVML counts for this process."""
    pynvml = pytest.importorskip("pynvml")
    pynvml.nvmlInit()
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    found = [each.usedGpuMemory for each in processes if each.pid == os.getpid()]
    return found[0] if found else pytest.skip("NVML knows this process under another id")


def captured(function):
    """A CUDA graph of the function, and the output that each replay overwrites."""
    with torch.no_grad():
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            function()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            output = function()
    return graph, output


_kept = []  # PyTorch calls a pool's allocator until the process ends.


def add_unmapped_pool(nbytes):
    """A tensor that PyTorch counts, at addresses with no memory behind them. That is how a sleeping vLLM looks."""
    from cuda.bindings import driver

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
    def reserve(size, device, stream):
        return int(driver.cuMemAddressReserve(size, 0, 0, 0)[1])

    keep = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)(lambda *_: None)
    allocator = torch._C._cuda_customAllocator(*(ctypes.cast(each, ctypes.c_void_p).value for each in (reserve, keep)))
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool(allocator)):
        _kept.append((reserve, keep, allocator, pool, torch.empty(nbytes, dtype=torch.uint8, device="cuda")))
