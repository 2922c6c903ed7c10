"""Keeps a new engine with NVMe offload from deleting the weights that another model has on the same path."""

from collections.abc import Callable
from contextlib import ExitStack

from deepspeed.runtime.config import DeepSpeedConfig

from .._compat import nvme
from ..engine.events import wrap


def apply(undo: ExitStack) -> None:
    wrap(undo, nvme.ParameterSwapper, "__init__", _construct)


def _construct(
    original: Callable[..., None],
    swapper: nvme.ParameterSwapper,
    /,
    ds_config: DeepSpeedConfig,
    *args: object,
    **kwargs: object,
) -> None:
    nvme.move_files_aside(ds_config)
    original(swapper, ds_config, *args, **kwargs)
