"""Makes an edit of a ZeRO-3 parameter reach its shard, be the parameter at rest or gathered for the moment."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import GatheredParameters, Init
from torch import nn

from .._compat import blocks, partitions, quantized
from ..engine import registry
from ..engine.events import CONSTRUCTION, MethodCall, apply_on_import, override, wrap
from ..engine.view import State, modules_in
from ..errors import OptionError
from ..shards import edits, zero3
from ..weights import whole
from . import _placeholders
from ._placeholders import EmptyData

# These know of ZeRO-3, and count on an empty parameter staying as it is.
_LIBRARIES = {"accelerate", "bitsandbytes", "deepspeed", "deepspeed_clean", "torch", "torchao", "transformers"}
_DATA: Any = torch.Tensor.data


def apply(undo: ExitStack) -> None:
    for engine in registry.find(State.RUNNING):
        edits.track(engine.params)
    CONSTRUCTION.observe(undo, _around_construction)
    override(undo, nn.Parameter, "data", property(_get_data, _set_data))
    override(undo, nn.Parameter, "detach", _detach)
    for name in filter(_placeholders.is_edit, dir(torch.Tensor)):
        if not name.startswith("_") or name in _placeholders.OPERATORS:
            override(undo, nn.Parameter, name, _in_place(getattr(torch.Tensor, name)))
    wrap(undo, Init, partitions.RELEASES, _release)
    wrap(undo, GatheredParameters, "__enter__", _enter)
    wrap(undo, GatheredParameters, "__exit__", _exit)
    apply_on_import(undo, "peft.tuners.tuners_utils", _wrap_peft)


@contextmanager
def _around_construction(call: MethodCall) -> Iterator[None]:
    yield
    edits.track(call.engine.params)


def _tracker_of(param: nn.Parameter) -> edits.Tracker | None:
    return None if torch.compiler.is_compiling() else edits.tracker_of(param)


def _is_user() -> bool:
    """Return whether the caller's caller is outside the libraries."""
    return sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES


def _get_data(param: nn.Parameter) -> torch.Tensor:
    values: torch.Tensor = _DATA.__get__(param)
    if (tracker := _tracker_of(param)) is None or not _is_user():
        return values
    return tracker.lend(values) if partitions.is_gathered(param) else EmptyData.of(param, values)


def _set_data(param: nn.Parameter, values: torch.Tensor) -> None:
    if (tracker := _tracker_of(param)) is not None and _is_user():
        if isinstance(values, EmptyData) and values.param is param:  # The end of `param.data += ...`.
            return
        if values.shape == partitions.whole_shape(param) and whole.at_rest([param]):
            whole.check_writable([param])
            zero3.overwrite(param, values.detach())
            return
        tracker.was_assigned = True
    _DATA.__set__(param, values)


def _detach(param: nn.Parameter) -> torch.Tensor:
    values = torch.Tensor.detach(param)
    is_tracked = _tracker_of(param) is not None and partitions.is_placeholder(param)
    return EmptyData.of(param, values) if is_tracked and _is_user() else values


def _in_place(original: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(original)
    def method(param: nn.Parameter, /, *args: object, **kwargs: object) -> object:
        is_tracked = _tracker_of(param) is not None and not (param.requires_grad and torch.is_grad_enabled())
        if is_tracked and _placeholders.caller()[0] not in _LIBRARIES:
            return _placeholders.edit(original, (param, *args), kwargs)
        result = original(param, *args, **kwargs)
        if is_tracked and partitions.is_placeholder(param):
            edits.forget([param])
        return result

    return method


def _release(original: Callable[..., object], init: Init, /, params: Any, *args: object, **kwargs: object) -> object:
    edits.write_back(params)
    return original(init, params, *args, **kwargs)


def _enter(original: Callable[..., object], block: GatheredParameters) -> object:
    edits.write_back(blocks.parameters_of(block))
    result = original(block)
    for tracker in filter(None, map(edits.tracker_of, blocks.parameters_of(block))):
        tracker.open_blocks += 1
    return result


def _exit(original: Callable[..., object], block: GatheredParameters, *error: object) -> object:
    try:
        return original(block, *error)
    finally:
        edits.forget(blocks.parameters_of(block))
        for tracker in filter(None, map(edits.tracker_of, blocks.parameters_of(block))):
            tracker.open_blocks = max(tracker.open_blocks - 1, 0)


def _wrap_peft(undo: ExitStack, module: ModuleType) -> None:
    wrap(undo, module, "onload_layer", _around_merge)


@contextlib.contextmanager
def _around_merge(original: Callable[..., Any], layer: nn.Module) -> Iterator[None]:
    """Make a layer whole while PEFT merges or unmerges it. The product of two empty matrices would be a zero."""
    is_tuner = callable(getattr(type(layer), "merge", None))
    params: list[torch.Tensor] = [p for p in layer.parameters() if edits.tracker_of(p)] if is_tuner else []
    if whole.placeholders(params) and quantized.layers_among(modules_in(layer)):
        raise OptionError(
            "Merging would replace a quantized weight that ZeRO-3 has sharded. Use "
            "deepspeed_clean.save_weights(model, folder, merge_adapters=True), or release the model first."
        )
    with whole.editing(params, "Merging an adapter"), original(layer):
        yield
