"""Every private name of DeepSpeed and PyTorch that the package uses.

These modules say how to read or change something. When and whether to do so is decided by their callers.
They test for features and not for versions, wherever a feature shows.
"""

from . import accelerator, closures, pytorch
from .accelerator import HOST
from .engine import anatomy, checkpoints, features, incomplete, links, methods, optimizers, passes, training_state
from .global_state import group_caches, parallel, process
from .model import fp8, modules, parameters, quantized, slices
from .pytorch import autograd, cuda_allocator, distributed, process_groups, references, storages
from .zero3 import blocks, coordinator, module_stack, nvme, partitions
