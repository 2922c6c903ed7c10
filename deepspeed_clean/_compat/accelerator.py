"""The device that DeepSpeed trains on, its ways of pinning host memory, and where DeepSpeed asks for that."""

import os
import re
import sys
from collections.abc import Callable

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.swap_tensor.utils import SwapBufferManager
from deepspeed.runtime.zero.partition_parameters import Init
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

HOST = torch.device("cpu")

MethodSlot = tuple[type, str]

# Besides an engine's constructor. The last makes ZeRO-2's buffers for gradient accumulation when it first needs them.
LONG_LIVED: tuple[MethodSlot, ...] = (
    (Init, "__init__"),
    (Init, "_zero_init_param"),
    (DeepSpeedZeroOptimizer, "async_accumulate_grad_in_cpu_via_gpu"),
)
OPTIMIZER_SWAP_BUFFERS: MethodSlot = (SwapBufferManager, "__init__")


def device() -> torch.device:
    return torch.device(get_accelerator().current_device_name())


def is_cpu() -> bool:
    """Return whether DeepSpeed trains on the CPU. Unlike `device()`, it does not start a GPU's driver."""
    return bool(get_accelerator().device_name() == HOST.type)


def is_cuda() -> bool:
    return bool(get_accelerator().device_name() == "cuda")


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def register(address: int, nbytes: int, flags: int) -> bool:
    """Pin host memory where it is. False if the driver refuses."""
    return not int(torch.cuda.cudart().cudaHostRegister(address, nbytes, flags))


def unregister(address: int) -> None:
    torch.cuda.check_error(int(torch.cuda.cudart().cudaHostUnregister(address)))


def when_idle(gpu: torch.device, action: Callable[[], None]) -> None:
    """Wait for all work on the GPU, and then run the action. It makes that GPU this thread's."""
    torch.cuda.set_device(gpu)
    torch.cuda.synchronize()
    action()


def synchronize() -> None:
    if device() != HOST:
        get_accelerator().synchronize()


def empty_cache() -> None:
    if device() != HOST:
        get_accelerator().empty_cache()


def is_natively_pinned(tensor: torch.Tensor) -> bool:
    """Return whether DeepSpeed's own allocator pinned the tensor (`DS_PIN_MEMORY_BACKEND=native`).

    Such memory is freed with the optimizer's buffer object, even while other tensors still view it.
    """
    pins = getattr(sys.modules.get("deepspeed.utils.pin_memory"), "_shared_native_pins", None)
    return pins is not None and tensor.is_cpu and bool(pins.is_pinned(tensor))


def is_pinned(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and (tensor.is_pinned() or is_natively_pinned(tensor))


def skip_shared_memory_collective() -> None:
    """Keep the CPU accelerator from compiling its all-reduce, which also leaves a large file in /dev/shm."""
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # type: ignore[attr-defined]


def pins_a_copy() -> MethodSlot:
    """Return the method that pins a copy of a tensor.

    In newer releases the accelerator inherits `pin_memory`, which chooses a backend and calls a private method.
    """
    kinds = type(get_accelerator()).__mro__
    name = (
        "_torch_pin_memory"
        if "pin_memory" not in vars(kinds[0]) and hasattr(kinds[0], "_torch_pin_memory")
        else "pin_memory"
    )
    return next(kind for kind in kinds if name in vars(kind)), name


def has_chosen_pinning() -> bool:
    """Return whether the user has said how DeepSpeed or PyTorch should pin."""
    settings = ",".join(os.environ.get(name, "") for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"))
    return bool(os.environ.get("DS_PIN_MEMORY_BACKEND") or re.search(r"pinned_use_\w+_host_register", settings))
