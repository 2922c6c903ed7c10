"""Gives a ZeRO-3 model a `state_dict` with its weights, and a `load_state_dict` that takes whole tensors."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from .._compat import accelerator, partitions, pytorch
from ..engine import listing
from ..engine.events import wrap
from ..errors import NoWeightsError
from ..shards import edits, guards, zero3
from ..weights import whole
from ._placeholders import LazyWeight, caller, values_of

# These take a `state_dict` for its names, or beside the shards, except in the functions that are named next.
_LIBRARIES = {
    "accelerate",
    "deepspeed",
    "deepspeed_clean",
    "lightning",
    "lightning_fabric",
    "peft",
    "pytorch_lightning",
}
_LIBRARIES |= {"transformers", "trl"}
_WANT_VALUES = {"save_pretrained", "get_peft_model_state_dict"}

# The entries of the outermost `state_dict` call, by the ids of their parameters, so that tied weights have one.
_entries: ContextVar[dict[int, LazyWeight] | None] = ContextVar("entries", default=None)
_is_inside = ContextVar("is_inside_state_dict", default=False)
_is_loading = ContextVar("is_loading", default=False)


def apply(undo: ExitStack) -> None:
    wrap(undo, nn.Module, "state_dict", _state_dict)
    wrap(undo, nn.Module, "_save_to_state_dict", _save_module)
    wrap(undo, nn.Module, "load_state_dict", _load_state_dict)
    wrap(undo, nn.Module, "_load_from_state_dict", _load_module)


def _state_dict(original: Callable[..., object], module: nn.Module, /, *args: object, **kwargs: object) -> object:
    if torch.compiler.is_compiling() or _is_inside.get():
        return original(module, *args, **kwargs)
    package, function = caller(through=["state_dict"])
    with ExitStack() as undo:
        undo.callback(_is_inside.reset, _is_inside.set(True))
        if package not in _LIBRARIES or function in _WANT_VALUES:
            undo.callback(_entries.reset, _entries.set({}))
        return original(module, *args, **kwargs)


def _save_module(
    original: Callable[..., None], module: nn.Module, destination: dict[str, object], prefix: str, keep_vars: bool
) -> None:
    original(module, destination, prefix, keep_vars)
    if not keep_vars and not torch.compiler.is_compiling() and (entries := _entries.get()) is not None:
        for name, param in pytorch.own_parameters(module).items():
            if partitions.is_placeholder(param) or _is_kept_whole(param):
                destination[prefix + name] = entries.setdefault(id(param), LazyWeight.of(param))


def _is_kept_whole(param: nn.Parameter) -> bool:
    """Return whether ZeRO-3 keeps the parameter whole. That is a new copy after each step, and no view follows."""
    tracker = edits.tracker_of(param)
    return tracker is not None and not tracker.open_blocks and partitions.is_persistent(param)


def _load_state_dict(
    original: Callable[..., object], module: nn.Module, /, state_dict: Any, strict: bool = True, assign: bool = False
) -> object:
    params = {name: p for name, p in module.named_parameters(remove_duplicate=False) if partitions.is_partitioned(p)}
    if isinstance(state_dict, Mapping) and assign and any(type(each) is LazyWeight for each in state_dict.values()):
        state_dict = {name: values_of(each, "load_state_dict()") for name, each in state_dict.items()}
    if not params or not isinstance(state_dict, Mapping) or any(map(guards.is_sharded, module.modules())):
        return original(module, state_dict, strict, assign)
    given = {name: param for name, param in params.items() if torch.is_tensor(state_dict.get(name))}
    resting = whole.at_rest(given.values())
    empty = [name for name, p in given.items() if not state_dict[name].numel() and partitions.whole_shape(p).numel()]
    if caller(through=["load_state_dict"])[0] in _LIBRARIES and (empty or not resting):
        return original(module, state_dict, strict, assign)  # A checkpoint of DeepSpeed's, whose shards come next.
    if empty:
        raise NoWeightsError(f"{empty[0]!r} is empty in this state dict: it was saved from ZeRO-3 without patch().")
    whole.check_writable(resting)
    with whole.meeting(resting, "load_state_dict()", whole.EDITING):
        pass  # Each rank writes only its own shards.
    token = _is_loading.set(True)
    try:
        return original(module, state_dict, strict, False)  # A parameter that was assigned would have no shard.
    finally:
        _is_loading.reset(token)
        edits.write_back(given.values())
        listing.note_writing(given.values())


def _load_module(
    original: Callable[..., None],
    module: nn.Module,
    /,
    state_dict: dict[str, object],
    prefix: str,
    *args: object,
    **kwargs: object,
) -> None:
    """Let PyTorch load a module's own parameters into whole tensors, and keep the ones that it has written."""
    if not _is_loading.get():
        original(module, state_dict, prefix, *args, **kwargs)
        return
    own = pytorch.own_parameters(module)
    resting = whole.at_rest(param for name, param in own.items() if prefix + name in state_dict)
    keys = (prefix + name for name in own)
    # While the parameter is lent, an entry that stands for that very parameter would read what is being written.
    state_dict.update({key: values_of(state_dict[key], "load_state_dict()") for key in keys if key in state_dict})
    versions = list(map(pytorch.version_of, resting))
    room = (param.new_empty(partitions.whole_shape(param), device=accelerator.device()) for param in resting)
    with torch.inference_mode(False), whole.lent(resting, room):
        original(module, state_dict, prefix, *args, **kwargs)
        for param, version in zip(resting, versions, strict=True):
            if pytorch.version_of(param) != version:
                zero3.overwrite(param, param.data)
        edits.forget(resting)
