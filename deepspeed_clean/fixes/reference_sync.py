"""Has TRL move its reference model towards the policy a bucket at a time. At ZeRO-3 it would gather both at once."""

from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType

from torch import nn

from .._compat import partitions
from ..engine.events import apply_on_import, wrap
from ..weights import whole


def apply(undo: ExitStack) -> None:
    apply_on_import(undo, "trl.trainer.callbacks", _wrap_callback)


def _wrap_callback(undo: ExitStack, module: ModuleType) -> None:
    wrap(undo, module.SyncRefModelCallback, "sync_target_model", _sync)


def _sync(original: Callable[..., None], /, model: nn.Module, target_model: nn.Module, alpha: float) -> None:
    if not any(map(partitions.is_partitioned, model.parameters())):
        original(model, target_model, alpha)
        return
    for sources, targets in whole.in_buckets(model.parameters(), target_model.parameters()):
        original(nn.ParameterList(sources), nn.ParameterList(targets), alpha)
