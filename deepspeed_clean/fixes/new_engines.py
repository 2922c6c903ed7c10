"""Watches engines being built, to know which exist and what their models were like before."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn

from .._compat import census, engines, modules, partitions, process
from ..teardown import guards
from .wrapping import wrap


def apply(undo: ExitStack) -> None:
    census.start_tracking()
    undo.callback(census.stop_tracking)
    for kind in census.ENGINE_CLASSES:
        wrap(undo, kind, "__init__", _build)


def _build(original: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
    model = kwargs.get("model", next((arg for arg in args if isinstance(arg, nn.Module)), None))
    if not isinstance(model, nn.Module):
        original(engine, *args, **kwargs)
        return
    _take_over_shards(model, kwargs.get("config_class"))
    modules.remember_user_settings(engine, model)
    census.track(engine)
    original(engine, *args, **kwargs)
    process.replace_linear_again(model.parameters())


def _take_over_shards(model: nn.Module, config: Any) -> None:
    """Make a model that a teardown left sharded look as if `zero.Init` had built it for this configuration."""
    guards.check_usable(model, zero3=engines.is_zero3_config(config))
    sharded = list(filter(guards.is_sharded, model.modules()))
    params = dict.fromkeys(param for module in sharded for param in module.parameters(recurse=False))
    if params:
        partitions.adapt_shards(list(filter(partitions.is_partitioned, params)), config)
