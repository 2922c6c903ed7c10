"""Keeps a new engine with NVMe offload from deleting the weights that another model has on the same path."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from .._compat import nvme
from ..engines import wrap


def apply(undo: ExitStack) -> None:
    wrap(undo, nvme.ParameterSwapper, "__init__", _construct)


def _construct(original: Callable[..., None], swapper: Any, /, ds_config: Any, *args: Any, **kwargs: Any) -> None:
    nvme.move_files_aside(ds_config)
    original(swapper, ds_config, *args, **kwargs)
