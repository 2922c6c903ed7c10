"""The states of the random number generators."""

import random

import numpy as np
import torch
from deepspeed.accelerator import get_accelerator

from .._compat import HOST, accelerator


class Generators:
    """Python's, NumPy's, and PyTorch's for the host and for this rank's device."""

    def __init__(self) -> None:
        self._python, self._numpy, self._host = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._device = accelerator.device()
        self._on_device = None if self._device == HOST else get_accelerator().get_rng_state(self._device.index)

    def restore_python_and_numpy(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)

    def restore_pytorch(self) -> None:
        torch.set_rng_state(self._host)
        if self._on_device is not None:
            get_accelerator().set_rng_state(self._on_device, self._device.index)
