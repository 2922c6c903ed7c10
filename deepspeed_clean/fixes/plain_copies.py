"""Makes a pickle or a deep copy of a running engine's layer a plain one, with whole weights."""

import copy
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from .._compat import accelerator, modules, parameters, partitions, pytorch
from ..engine.events import apply_on_import, override, wrap
from ..weights import whole


def apply(undo: ExitStack) -> None:
    override(undo, nn.Module, "__reduce_ex__", _reduce_module)
    wrap(undo, parametrize, "deepcopy", _copy_attributes)  # A parametrized layer copies its own attributes.
    wrap(undo, nn.Parameter, "__reduce_ex__", _reduce_parameter)
    wrap(undo, nn.Parameter, "__deepcopy__", _copy_parameter)
    apply_on_import(undo, "bitsandbytes.nn.modules", _wrap_bitsandbytes)


def _wrap_bitsandbytes(undo: ExitStack, module: ModuleType) -> None:
    for kind in (module.Params4bit, module.Int8Params):
        wrap(undo, kind, "__deepcopy__", _copy_parameter)


def _reduce_module(module: nn.Module, protocol: int) -> object:
    recipe: Any = super(nn.Module, module).__reduce_ex__(protocol)
    # A shallow copy shares the parameters, and so needs the hooks that gather them.
    if sys._getframe(1).f_code is copy.copy.__code__ or len(recipe) < 3 or not pytorch.is_module_state(recipe[2]):
        return recipe
    return (*recipe[:2], modules.plain_attributes(recipe[2]), *recipe[3:])


def _copy_attributes(original: Callable[..., object], state: Any, /, *args: object) -> object:
    return original(modules.plain_attributes(state) if pytorch.is_module_state(state) else state, *args)


def _with_values(param: nn.Parameter, action: str, use: Callable[[], Any]) -> Any:
    resting = whole.placeholders([param]) and whole.at_rest([param])
    with whole.lent(resting, whole.gather(resting, accelerator.device() if resting else None, action)):
        return use()


def _copy_parameter(original: Callable[..., nn.Parameter], param: nn.Parameter, memo: dict[int, object]) -> object:
    result = _with_values(param, "Copying a ZeRO-3 parameter", lambda: original(param, memo))
    if vars(result):
        object.__setattr__(result, "__dict__", parameters.plain_attributes(param, vars(result)))
    return result


def _reduce_parameter(original: Callable[..., Any], param: nn.Parameter, protocol: int) -> object:
    if not (partitions.is_partitioned(param) or parameters.views_a_flat_buffer(param)):
        return original(param, protocol)
    rebuild, (data, *rest) = _with_values(param, "Pickling a ZeRO-3 parameter", lambda: original(param, protocol))
    state = parameters.plain_attributes(param, rest[-1])
    if data.untyped_storage().nbytes() > data.nbytes:  # Or the whole flat buffer would be stored with it.
        data = data.clone()
    if torch.is_tensor(state.get("data")):  # bitsandbytes repeats it.
        state["data"] = data
    return rebuild, (data, *rest[:-1], state)
