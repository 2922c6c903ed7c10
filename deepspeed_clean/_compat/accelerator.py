"""The device that DeepSpeed trains on, and its ways of pinning host memory."""

import sys

import torch
from deepspeed.accelerator import get_accelerator

HOST = torch.device("cpu")


def device() -> torch.device:
    return torch.device(get_accelerator().current_device_name())


def is_cpu() -> bool:
    """Unlike `device()`, it does not start a GPU's driver."""
    return bool(get_accelerator().device_name() == HOST.type)


def is_cuda() -> bool:
    return bool(get_accelerator().device_name() == "cuda")


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def register(address: int, nbytes: int, flags: int) -> bool:
    """Pin host memory where it is. False if the driver refuses."""
    return not int(torch.cuda.cudart().cudaHostRegister(address, nbytes, flags))


def unregister_when_idle(address: int, gpu: torch.device) -> None:
    """It first waits for all work on the GPU, since a copy on any stream may still use the memory."""
    torch.cuda.set_device(gpu)
    torch.cuda.synchronize()
    torch.cuda.check_error(int(torch.cuda.cudart().cudaHostUnregister(address)))


def synchronize() -> None:
    if device() != HOST:
        get_accelerator().synchronize()


def empty_cache() -> None:
    if device() != HOST:
        get_accelerator().empty_cache()


def is_natively_pinned(tensor: torch.Tensor) -> bool:
    """Whether DeepSpeed's own allocator pinned the tensor (`DS_PIN_MEMORY_BACKEND=native`).

    Such memory is freed with the optimizer's buffer object, even while other tensors still view it.
    """
    pins = getattr(sys.modules.get("deepspeed.utils.pin_memory"), "_shared_native_pins", None)
    return pins is not None and tensor.is_cpu and bool(pins.is_pinned(tensor))


def is_pinned(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and (tensor.is_pinned() or is_natively_pinned(tensor))


def skip_shared_memory_collective() -> None:
    """Keep the CPU accelerator from compiling its all-reduce, which also leaves a large file in /dev/shm."""
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # type: ignore[attr-defined]
