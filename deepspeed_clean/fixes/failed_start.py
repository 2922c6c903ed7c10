"""Takes apart an engine whose constructor raised, so that the model can be used again."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from deepspeed.runtime.config import DeepSpeedConfig
from torch import nn

from .._compat import HOST, fp8, incomplete, partitions, process, pytorch
from ..engine.events import CONSTRUCTION, MethodCall, wrap
from ..engine.view import State
from ..teardown.options import Weights
from ..teardown.runner import release_after_error


def apply(undo: ExitStack) -> None:
    CONSTRUCTION.observe(undo, _around_construction)
    wrap(undo, DeepSpeedConfig, "__init__", _read_config)


def _read_config(original: Callable[..., None], /, *args: object, **kwargs: object) -> None:
    with process.resuming_zero_init():
        original(*args, **kwargs)


@contextmanager
def _around_construction(call: MethodCall) -> Iterator[None]:
    optimizer = call.kwargs.get("optimizer")
    weights, restore_optimizer = _way_back(call), _snapshot(optimizer)
    stepped = _stepped_by(optimizer, call.model)
    try:
        yield
    except BaseException as error:
        vars(call.engine.raw)["module"] = call.model
        call.engine.bookkeeping.forced_state = State.FAILED
        incomplete.recover_parts(call.engine.raw, error.__traceback__)
        if restore_optimizer is not None:
            incomplete.disown(call.engine.raw, optimizer)
            restore_optimizer()
        converted = {
            name: stepped[name] for name, p in call.model.named_parameters() if name in stepped and fp8.is_wrapper(p)
        }
        release_after_error(call.engine, weights)
        _put_back(call.model, converted)
        raise


def _stepped_by(optimizer: object, model: nn.Module) -> dict[str, nn.Parameter]:
    params = {param for group in getattr(optimizer, "param_groups", ()) for param in group["params"]}
    return {name: param for name, param in model.named_parameters() if param in params}


def _put_back(model: nn.Module, originals: dict[str, nn.Parameter]) -> None:
    """Put back the parameters that FP8 training has replaced. The user's optimizer has the original ones."""
    replacements: dict[torch.Tensor, torch.Tensor] = {model.get_parameter(name): p for name, p in originals.items()}
    for current, original in replacements.items():
        original.data = current.data
    if replacements:
        pytorch.replace_tensors(model.modules(), replacements)


def _way_back(call: MethodCall) -> Weights:
    """Return the mode that returns the weights to where they are now."""
    params = list(call.model.parameters())
    if any(map(partitions.is_partitioned, params)):
        return "auto"
    return "cpu" if all(param.device == HOST for param in params) else "device"


def _snapshot(optimizer: object) -> Callable[[], None] | None:
    """Return a function that puts the user's optimizer back as it is now. DeepSpeed rewrites it early on."""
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
