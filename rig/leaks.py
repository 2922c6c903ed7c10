"""The common ground of the leak tests."""

import torch

import deepspeed_clean

from . import measure
from .training import batch

LARGE = {"width": 701, "depth": 4}  # 4.8 MiB in 16 bits, so that one forgotten copy is over the limit.
BIG_BATCH = 2048  # A single one of its activations is over the limit.


def warm_up(setup, master=False):
    """Load what loads on first use, and return the memory in use after that."""
    run = setup.trained(steps=max(2, setup.extra.get("gradient_accumulation_steps", 0) + 2), **LARGE | {"depth": 1})
    if torch.cuda.is_available() and setup.optimizer != "none":  # Other sizes load other kernels into the heap.
        run.engine.backward(run.engine(batch(size=BIG_BATCH)))
    deepspeed_clean.release(run.engine, master=master)
    del run
    return measure.settled()


def left_beyond(start, *weights):
    """MiB in use since the start, apart from these collections of tensors."""
    return (measure.live() - start - sum(map(measure.size_of, weights))) / measure.MIB


def mib_per_run(run_once, runs=3):
    """Growth in live memory, after a first run that loads what loads on first use.

    `run_once` returns the handles that stay referenced, and the models whose weights they may keep.
    """
    run_once()
    start = measure.settled()
    results = [run_once() for _ in range(runs)]
    tensors = {
        tensor for _, models in results for model in models for tensor in (*model.parameters(), *model.buffers())
    }
    growth = (measure.settled() - start - measure.size_of(tensors)) / runs / measure.MIB
    print(f"{growth:.2f} MiB per run")
    return growth


def assert_leaks_until_patched(train):
    """What `train` returns is dropped. Stock DeepSpeed keeps its memory, and with `patch()` it goes."""

    def run():
        train()
        return None, []

    assert mib_per_run(run, runs=1) > 10
    deepspeed_clean.patch()
    assert mib_per_run(run) < 1
