"""Takes apart an engine whose constructor raised, so that the model can be used again."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from deepspeed.runtime.config import DeepSpeedConfig
from torch import nn

from .._compat import HOST, fp8, half_built, partitions, process, pytorch
from ..engines import CONSTRUCTION, Call, registry, wrap
from ..teardown.after_error import release_after_error
from ..teardown.options import Weights


def apply(undo: ExitStack) -> None:
    CONSTRUCTION.observe(undo, _around_construction)
    wrap(undo, DeepSpeedConfig, "__init__", _read_config)


def _read_config(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    with process.resuming_zero_init():
        original(*args, **kwargs)


@contextmanager
def _around_construction(call: Call) -> Iterator[None]:
    optimizer = call.kwargs.get("optimizer")
    weights, restore_optimizer = _way_back(call), _snapshot(optimizer)
    stepped = _stepped_by(optimizer, call.model)
    try:
        yield
    except BaseException as error:
        registry.mark_failed(call.engine, call.model)
        half_built.recover_parts(call.engine, error.__traceback__)
        if restore_optimizer is not None:
            half_built.disown(call.engine, optimizer)
            restore_optimizer()
        converted = {
            name: stepped[name] for name, p in call.model.named_parameters() if name in stepped and fp8.is_wrapper(p)
        }
        release_after_error(call.engine, weights)
        _put_back(call.model, converted)
        raise


def _stepped_by(optimizer: Any, model: nn.Module) -> dict[str, nn.Parameter]:
    params = {param for group in getattr(optimizer, "param_groups", ()) for param in group["params"]}
    return {name: param for name, param in model.named_parameters() if param in params}


def _put_back(model: nn.Module, originals: dict[str, nn.Parameter]) -> None:
    """FP8 training replaces parameters, and the user's optimizer has the original ones."""
    replacements: dict[torch.Tensor, torch.Tensor] = {model.get_parameter(name): p for name, p in originals.items()}
    for current, original in replacements.items():
        original.data = current.data
    if replacements:
        pytorch.replace_tensors(model.modules(), replacements)


def _way_back(call: Call) -> Weights:
    """The mode that returns the weights to where they are now."""
    params = list(call.model.parameters())
    if any(map(partitions.is_partitioned, params)):
        return "auto"
    return "cpu" if all(param.device == HOST for param in params) else "device"


def _snapshot(optimizer: Any) -> Callable[[], None] | None:
    """DeepSpeed rewrites the user's optimizer early on. Returns what undoes that."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        return None
    groups = [(group, list(group["params"])) for group in optimizer.param_groups]
    known = set(map(id, optimizer.state))

    def restore() -> None:
        optimizer.param_groups[:] = [group for group, _ in groups]
        for group, params in groups:
            group["params"] = params
        for key in [key for key in optimizer.state if id(key) not in known]:
            del optimizer.state[key]

    return restore
