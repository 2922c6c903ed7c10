"""Every private name of DeepSpeed and PyTorch that the package uses. Features are tested for, never versions.

These modules say how to read or change something. When and whether to do so is decided by their callers.
"""

from . import accelerator, closures, pinning, pytorch
from .accelerator import HOST
from .engine import (
    anatomy,
    auto_ep,
    budgets,
    checkpoints,
    features,
    half_built,
    methods,
    optimizer_state,
    optimizers,
    orphans,
    roles,
    sharing,
    training_state,
    weak_hooks,
)
from .global_state import group_caches, parallel, process
from .model import fp8, modules, parameters, quantized, slices
from .pytorch import autograd, cuda_allocator, distributed, references, storages
from .zero3 import backward, blocks, coordinator, module_stack, nvme, partitions
