"""Takes edits of the model's weights into the master weights, with which the next update would overwrite them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.utils import mixed_precision_linkage
from torch.utils.weak import WeakIdKeyDictionary

from .._compat import HOST, accelerator, anatomy, features, fp8, methods, optimizers, partitions, pytorch
from ..engine import registry
from ..engine.events import CONSTRUCTION, MethodCall, wrap
from ..engine.view import Engine, State
from ..memory import fingerprint
from ..shards import edits, masters
from ..shards.sharded import ShardedTensor

# The parameters whose master weights are the newer ones until the next update, as after `safe_set_full_fp32_param`.
_set_directly = WeakIdKeyDictionary()


class _Weights(NamedTuple):
    """What tells whether this rank's weights have changed. An edit through `data` shows in nothing but the values."""

    fingerprint: int
    versions: list[int]  # Of the shards. Offloaded ones are too slow to read, and have nothing else to show an edit.
    sizes: list[int]


def apply(undo: ExitStack) -> None:
    for engine in registry.find(State.RUNNING):
        engine.bookkeeping.weights_after_update = None
    CONSTRUCTION.observe(undo, _around_construction)
    wrap(undo, DeepSpeedEngine, methods.UPDATE, _update)
    wrap(undo, DeepSpeedEngine, "save_checkpoint", _save_checkpoint)
    wrap(undo, DeepSpeedEngine, "load_checkpoint", _load_checkpoint)
    wrap(undo, mixed_precision_linkage, "set_full_hp_param", _set_master)
    for name in ("set_full_hp_param", "set_local_hp_param"):
        wrap(undo, DeepSpeedZeroOptimizer_Stage3, name, _set_sharded_master)


@contextmanager
def _around_construction(call: MethodCall) -> Iterator[None]:
    yield
    call.engine.bookkeeping.weights_after_update = _measure(call.engine)


def _update(original: Callable[..., object], raw: DeepSpeedEngine, /, *args: object, **kwargs: object) -> object:
    engine = Engine(raw)
    for master, values in _edits(engine):
        _write(master, values)
    result = original(raw, *args, **kwargs)
    engine.bookkeeping.weights_after_update = _measure(engine)
    for param in engine.mastered_params if _set_directly else ():
        _set_directly.pop(param, None)
    return result


def _save_checkpoint(
    original: Callable[..., object], raw: DeepSpeedEngine, /, *args: object, **kwargs: object
) -> object:
    """Save the edits, and keep the precise weights: the edit may be a swap with an average, which is swapped back."""
    with ExitStack() as undo:
        for master, values in _edits(Engine(raw)) if not Engine(raw).roles_asleep else ():
            earlier = master.own_elements().to(HOST, copy=True)
            undo.callback(_take_back, raw, master, earlier)
            _write(master, values)
        return original(raw, *args, **kwargs)


def _load_checkpoint(original: Callable[..., Any], raw: DeepSpeedEngine, /, *args: object, **kwargs: object) -> object:
    """Let the master weights stand where a checkpoint has only those, as after `exclude_frozen_parameters`."""
    versions = {param: pytorch.version_of(param) for param in Engine(raw).mastered_params}
    path, state = original(raw, *args, **kwargs)
    for param, master in masters.copies_in(raw).items() if path is not None and Engine(raw).stage < 3 else ():
        if pytorch.version_of(param) == versions[param] and masters.edited(param, master) is not None:
            _set_directly[param] = None
    return path, state


def _take_back(raw: DeepSpeedEngine, master: ShardedTensor, values: torch.Tensor) -> None:
    if not features.has_pending_checkpoint(raw):  # Another process is still reading them.
        _write(master, values)


def _write(master: ShardedTensor, values: torch.Tensor) -> None:
    assert master.write is not None
    master.write(values)


def _parts(engine: Engine) -> list[tuple[optimizers.MasterPart, torch.Tensor | None]]:
    wrapper = anatomy.wrapper_of(engine.raw)
    if features.has_state_in_workers(engine.raw):  # Their updates go on between steps.
        return []
    return list(zip(optimizers.master_parts(wrapper), optimizers.weight_buffers(wrapper), strict=False))


def _measure(engine: Engine) -> _Weights:
    own, versions, sizes, is_sharded = [], [], [], engine.stage == 3
    for part, buffer in _parts(engine):
        if buffer is not None and (not is_sharded or buffer.device == accelerator.device()):
            start = part.group.rank() * part.flat.numel() if part.group else 0
            own.append(buffer if is_sharded else buffer[start : start + part.flat.numel()])
        if is_sharded:
            versions += [pytorch.version_of(partitions.stored(param)) for param in part.params]
        else:
            sizes += [param.numel() for param in part.params]
    return _Weights(fingerprint.of(own), versions, sizes)


def _edits(engine: Engine) -> Iterator[tuple[ShardedTensor, torch.Tensor]]:
    """Yield the master weights that need new values, one by one."""
    before = engine.bookkeeping.weights_after_update
    if engine.stage == 3:
        edits.write_back(engine.mastered_params)
    else:
        sizes = [param.numel() for part, _ in _parts(engine) for param in part.params]
        if isinstance(before, _Weights) and sizes != before.sizes:  # Parameters have been emptied or resized.
            return
        _return_to_buffers(engine)
    if _parts(engine) and before != _measure(engine):
        for param, master in masters.copies_in(engine.raw).items():
            if param not in _set_directly and (values := masters.edited(param, master)) is not None:
                yield master, values


def _return_to_buffers(engine: Engine) -> None:
    """Move the values that were assigned to parameters' `data` into the flat buffers, which the update writes to."""
    moves = []
    for part, buffer in _parts(engine):
        offsets = part.offsets or accumulate((param.numel() for param in part.params), initial=0)
        for param, offset in zip(part.params, offsets, strict=False) if buffer is not None else ():
            assert buffer is not None
            values = fp8.values_of(param)
            if values.data_ptr() != buffer.data_ptr() + offset * buffer.element_size() and values.numel():
                view = buffer.data[offset : offset + values.numel()].view(values.shape)
                moves.append((param, view, values.data.to(HOST, copy=True)))  # Two may have changed places.
    for param, view, values in moves:
        fp8.assign(param, view.copy_(values))


def _set_master(original: Callable[..., object], param: Any, value: object, optim_state_key: object = None) -> object:
    if optim_state_key is None:
        _set_directly[param] = None
    return original(param, value, optim_state_key)


def _set_sharded_master(
    original: Callable[..., object], optimizer: object, value: object, param: Any, optim_state_key: object = None
) -> object:
    if optim_state_key is None:
        _set_directly[param] = None
    return original(optimizer, value, param, optim_state_key)
