"""Where an engine keeps what decides its later training, and what among that is only machinery."""

import dataclasses
import functools
import math
import re
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Collection, Iterator
from enum import Enum
from numbers import Number
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.runtime import lr_schedules
from deepspeed.runtime.activation_checkpointing import checkpointing
from deepspeed.runtime.engine import DeepSpeedEngine
from torch import nn

from ... import heap
from .. import closures
from ..model import quantized
from ..zero3 import partitions
from . import anatomy

_OF_ENGINES = (
    *("optimizer", "basic_optimizer", "lr_scheduler", "torch_autocast_z0_gradscaler"),
    *("global_steps", "global_samples", "micro_steps", "skipped_steps", "gas_boundary_ctr"),
    *("_is_gradient_accumulation_boundary", "_unmanaged_backward_count", "_step_applied"),
    *("_global_grad_norm", "losses", "enable_backward_allreduce", "pipeline_enable_backward_allreduce"),
    *("progressive_layer_drop", "curriculum_scheduler_legacy", "random_ltd_scheduler", "block_eigenvalue"),
)
OF_TENSORS = (
    *("ds_tensor", "ds_quant_scale", "grad_accum", "_hp_mapping", "_hp_grad", "stale", "ds_grad_is_ready"),
    *quantized.SIDE_ATTRIBUTES,
)
DEEP = frozenset({"state", *quantized.SIDE_ATTRIBUTES})  # Under these, objects of any library are state.
SCHEDULERS = (
    torch.optim.lr_scheduler.LRScheduler,
    torch.optim.lr_scheduler.ReduceLROnPlateau,
    *(lr_schedules.WarmupLR, lr_schedules.WarmupCosineLR, lr_schedules.OneCycle, lr_schedules.LRRangeTest),
)

_STATEFUL = (torch.optim.Optimizer, torch.amp.GradScaler, *SCHEDULERS)
_NEVER_STATEFUL = (nn.Module, type, ModuleType, Enum)
# The modules of DeepSpeed whose objects configure, measure, communicate or prefetch.
_MACHINERY = re.compile(r"config|timer|monitor|\.comm\b|topology|parameter_offload|partition(ed)?_param")
_SCRATCH = frozenset(
    {
        "ipg_buffer",
        "_DeepSpeedZeroOptimizer_Stage3__ipg_bucket_flat_buffer",
        "temp_grad_buffer_for_cpu_offload",
        "temp_grad_buffer_for_gpu_offload",
    }
)
_DATA = (type(None), Number, str, bytes, torch.Tensor, torch.dtype, torch.device, np.ndarray, np.generic)
_HOOK_RECORDS = frozenset(name for name in vars(nn.Module()) if "hook" in name)
_NEGLIGIBLE = 2**-30  # A power of beta that is lost when it is taken from 1 in fp32.


def roots(engine: DeepSpeedEngine) -> list[tuple[object, Collection[str] | None]]:
    scheduler = vars(engine).get("lr_scheduler")  # It can be of any class.
    own = [(scheduler, None)] if hasattr(scheduler, "__dict__") else []
    return [*own, (engine, _OF_ENGINES), (checkpointing.get_cuda_rng_tracker(), ("states_",))]


def of_quantized_layer(module: nn.Module) -> Collection[str]:
    return ("state", "quant_state") if quantized.is_bitsandbytes(module) else ()


def is_machinery(name: str) -> bool:
    return name.endswith("_hooks") or name.startswith("_deepspeed_clean")


def is_scratch(holder: object, name: str) -> bool:
    """Return whether the tensors under this attribute are written before they are read in each backward pass."""
    return name in _SCRATCH or (name == "buffer" and type(holder).__name__ in ("IPGBucket", "IPGBucketZ3"))


def belongs_to_hooks(name: str, value: object) -> bool:
    """Return whether a module's attribute is about its hooks, which stay as they are."""
    return name in _HOOK_RECORDS or type(value) is torch.utils.hooks.RemovableHandle


def holds_state(thing: object) -> bool:
    """Return whether the attributes of an object that an engine refers to decide its training."""
    kind = type(thing)
    is_deepspeeds = closures.is_deepspeeds(kind) and not _MACHINERY.search(kind.__module__)
    return issubclass(kind, _STATEFUL) or (is_deepspeeds and has_attributes(thing))


def has_attributes(thing: object) -> bool:
    if issubclass(type(thing), _STATEFUL):
        return True
    if issubclass(type(thing), _NEVER_STATEFUL) or callable(thing):
        return False
    return type(getattr(thing, "__dict__", None)) is dict


def is_record(thing: object) -> bool:
    """Return whether an object that a module refers to holds only values, such as a configuration or statistics.

    Any other may lead to the whole program: to a Trainer, a data loader or another engine's optimizer.
    """
    kind = type(thing)
    if issubclass(kind, _STATEFUL) or closures.is_deepspeeds(kind) or not has_attributes(thing):
        return False
    is_declared = dataclasses.is_dataclass(kind) or issubclass(kind, SimpleNamespace | Namespace)
    return is_declared or kind.__name__.endswith("Config") or _is_data(vars(thing), depth=3)


def _is_data(value: Any, depth: int) -> bool:
    if type(value) in (dict, list, tuple, set, deque):
        items = value.values() if type(value) is dict else value
        return depth > 0 and all(_is_data(each, depth - 1) for each in items)
    return issubclass(type(value), _DATA)


def scheduler_classes() -> list[type]:
    """Return the known ones, and those of libraries such as timm, which derive from none of them."""
    named = (kind for kind in heap.with_subclasses([object]) if re.search("Schedule|LR$", kind.__name__))
    return [*SCHEDULERS, *(kind for kind in named if hasattr(kind, "step") and not issubclass(kind, nn.Module))]


def schedulers_inside(scheduler: object) -> list[object]:
    """Return those that a `SequentialLR` chains, or the one that Accelerate has wrapped."""
    state = getattr(scheduler, "__dict__", {})
    return [*state.get("_schedulers", ()), *filter(None, [state.get("scheduler")])]


def note_rates(scheduler: object, rates: list[object]) -> None:
    """Set what a scheduler's `get_last_lr()` returns."""
    if "_last_lr" in getattr(scheduler, "__dict__", {}):
        vars(scheduler)["_last_lr"] = rates


def has_unreduced_gradients(engine: DeepSpeedEngine) -> bool:
    """Return whether a ZeRO-3 parameter still has its gradient, as after a backward pass that raised."""
    return any(partitions.is_partitioned(p) and p.grad is not None for p in anatomy.trained_parameters(engine))


def rewind_native_optimizers(engine: DeepSpeedEngine) -> None:
    """Set the native optimizers back to the restored step.

    Adam's CPU kernels keep the powers of their betas in C++, and multiply them at each step. After a jump in the step
    they call `pow`, which rounds differently. So take them through the steps again.
    """
    for optimizer, update in _native_adams(engine):
        groups = optimizer.param_groups
        steps = [int(state["step"]) for state in optimizer.state.values() if "step" in state]
        last, betas = max(steps, default=0), groups[-1]["betas"]
        is_felt = max(betas) > 0 and last * math.log(max(betas)) > math.log(_NEGLIGIBLE)
        # Older releases call `pow` when a step has several tensors.
        for step in (*(range(last + 1) if is_felt else [last]), *steps[1:2]):
            update(step, betas)


def _native_adams(engine: DeepSpeedEngine) -> Iterator[tuple[Any, Callable[[int, tuple[float, float]], object]]]:
    """Yield each native Adam, with a function that updates one element of no importance."""
    tensors = list(torch.zeros(4, 1, dtype=torch.float32, device="cpu"))
    for part in anatomy.parts_of(engine).values():
        if isinstance(part, DeepSpeedCPUAdam):
            yield part, functools.partial(_update_cpu_adam, part, tensors)
        elif isinstance(part, FusedAdam) and part._dummy_overflow_buf.is_cpu:
            yield part, functools.partial(_update_fused_adam, part, tensors)


def _update_cpu_adam(
    optimizer: DeepSpeedCPUAdam, tensors: list[torch.Tensor], step: int, betas: tuple[float, float]
) -> None:
    optimizer.ds_opt_adam.adam_update(optimizer.opt_id, step, 0.0, *betas, 1.0, 0.0, False, *tensors)


def _update_fused_adam(
    optimizer: FusedAdam, tensors: list[torch.Tensor], step: int, betas: tuple[float, float]
) -> None:
    flag, mode = optimizer._dummy_overflow_buf, optimizer.adam_w_mode
    optimizer.multi_tensor_adam(1, flag, [[each] for each in tensors], 0.0, *betas, 1.0, step, mode, 0, 0.0)
