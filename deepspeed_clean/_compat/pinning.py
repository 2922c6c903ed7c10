"""Where DeepSpeed asks for pinned memory, and where it keeps what it gets for as long as an engine lives."""

import os
import re

from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.swap_tensor.utils import SwapBufferManager
from deepspeed.runtime.zero.partition_parameters import Init
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

Method = tuple[type, str]

# Besides an engine's constructor. The last makes ZeRO-2's buffers for gradient accumulation when it first needs them.
LONG_LIVED: tuple[Method, ...] = (
    (Init, "__init__"),
    (Init, "_zero_init_param"),
    (DeepSpeedZeroOptimizer, "async_accumulate_grad_in_cpu_via_gpu"),
)
OPTIMIZER_SWAP_BUFFERS: Method = (SwapBufferManager, "__init__")


def pins_a_copy() -> Method:
    """In newer releases the accelerator inherits `pin_memory`, which chooses a backend and calls a private method."""
    kinds = type(get_accelerator()).__mro__
    name = (
        "_torch_pin_memory"
        if "pin_memory" not in vars(kinds[0]) and hasattr(kinds[0], "_torch_pin_memory")
        else "pin_memory"
    )
    return next(kind for kind in kinds if name in vars(kind)), name


def has_chosen_backend() -> bool:
    """Whether the user has said how DeepSpeed or PyTorch should pin."""
    settings = ",".join(os.environ.get(name, "") for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"))
    return bool(os.environ.get("DS_PIN_MEMORY_BACKEND") or re.search(r"pinned_use_\w+_host_register", settings))
