"""Makes an engine obey `requires_grad` after its start.

DeepSpeed updates one flat tensor for a whole group, so momentum and weight decay go on moving a layer that has been
frozen. And it leaves out of that tensor whatever was frozen when it started.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from torch import nn

from .. import heap
from .._compat import HOST, anatomy, checkpoints, features, methods, optimizers
from ..engine import registry
from ..engine.events import CONSTRUCTION, MethodCall, wrap
from ..engine.inventory import named_tensors
from ..engine.view import Engine, State
from ..errors import DeepSpeedCleanError
from ..integrations import overrides
from ..shards import masters

# These treat each element by itself, and keep their state in tensors of the weights' shape.
_ELEMENTWISE = ("torch.optim.", "deepspeed.ops.adam.", "deepspeed.ops.adagrad.", "deepspeed.ops.lion.")


def apply(undo: ExitStack) -> None:
    for engine in registry.find(State.RUNNING):
        _note_frozen(engine)
    CONSTRUCTION.observe(undo, _around_construction)
    wrap(undo, DeepSpeedEngine, methods.BACKWARD_START, _backward)
    wrap(undo, DeepSpeedEngine, "step", _step)
    wrap(undo, DeepSpeedEngine, methods.UPDATE, _update)
    wrap(undo, DeepSpeedEngine, "save_checkpoint", _save_checkpoint)
    wrap(undo, DeepSpeedEngine, "load_module_state_dict", _load_module)


@contextmanager
def _around_construction(call: MethodCall) -> Iterator[None]:
    yield
    _note_frozen(call.engine)


def _note_frozen(engine: Engine) -> None:
    stepped = set(engine.stepped_params)
    params = engine.model.parameters() if engine.trains else ()
    engine.bookkeeping.frozen_at_start = [
        param for param in params if not param.requires_grad and param not in stepped
    ]


@contextmanager
def _requiring_grad(flags: Mapping[nn.Parameter, bool]) -> Iterator[None]:
    with ExitStack() as undo:
        for param, flag in flags.items():
            if param.requires_grad != flag:
                undo.callback(param.requires_grad_, not flag)
                param.requires_grad_(flag)
        yield


def _save_checkpoint(
    original: Callable[..., object], raw: DeepSpeedEngine, /, *args: object, **kwargs: object
) -> object:
    """Save the layers that have been unfrozen too. DeepSpeed takes it that the optimizer's files have those."""
    with _requiring_grad(dict.fromkeys(Engine(raw).bookkeeping.frozen_at_start, False)):
        return original(raw, *args, **kwargs)


def _load_module(
    original: Callable[..., object],
    raw: DeepSpeedEngine,
    /,
    checkpoint: Mapping[str, Any],
    *args: object,
    **kwargs: object,
) -> object:
    """Go by what was frozen when the checkpoint was saved."""
    engine, saved = Engine(raw), checkpoints.saved_as_frozen(raw, checkpoint)
    flags = dict.fromkeys(_frozen_now(engine), True)
    flags.update((param, False) for param in (*flags, *engine.bookkeeping.frozen_at_start) if param in saved)
    with _requiring_grad(flags):
        return original(raw, checkpoint, *args, **kwargs)


def _frozen_now(engine: Engine) -> set[nn.Parameter]:
    return {param for param in engine.mastered_params if not param.requires_grad}


def _backward(original: Callable[..., object], raw: DeepSpeedEngine, /, *args: object, **kwargs: object) -> object:
    """Note what is frozen. As in PyTorch, what counts is whether a parameter gets a gradient."""
    notes, frozen = Engine(raw).bookkeeping, _frozen_now(Engine(raw))
    earlier = notes.frozen_in_backward
    notes.frozen_in_backward = {param: earlier is None or earlier.get(param, False) for param in frozen}
    return original(raw, *args, **kwargs)


def _step(original: Callable[..., object], raw: DeepSpeedEngine, /, *args: object, **kwargs: object) -> object:
    _refuse_untrained(Engine(raw))
    return original(raw, *args, **kwargs)


def _refuse_untrained(engine: Engine) -> None:
    thawed = [param for param in engine.bookkeeping.frozen_at_start if param.requires_grad and param.grad is not None]
    if not thawed:
        return
    trained = {param for each in registry.find(State.RUNNING) for param in each.stepped_params}
    others = set(heap.instances(torch.optim.Optimizer)).difference(engine.parts.values())
    trained.update(
        param for each in others for group in vars(each).get("param_groups", ()) for param in group["params"]
    )
    if left := [param for param in thawed if param not in trained]:
        name = named_tensors([engine.model]).get(left[0], "A parameter")
        raise DeepSpeedCleanError(
            f"{name!r} was frozen when this engine started, so the engine cannot train it. Call "
            "deepspeed_clean.release(engine), and deepspeed.initialize again. Or freeze such layers after "
            "deepspeed.initialize, and they can be unfrozen at any time. Nothing was updated."
        )
    engine.bookkeeping.frozen_at_start = [
        param for param in engine.bookkeeping.frozen_at_start if param not in trained
    ]


def _update(original: Callable[..., object], raw: DeepSpeedEngine, /, *args: object, **kwargs: object) -> object:
    _refuse_untrained(engine := Engine(raw))  # A pipeline has no `step`.
    last, engine.bookkeeping.frozen_in_backward = engine.bookkeeping.frozen_in_backward, None
    frozen = _frozen_now(engine) if last is None else {param for param, always in last.items() if always}
    if last:
        optimizers.mend_frozen_gradients(raw, last)
    if not frozen:
        return original(raw, *args, **kwargs)
    if features.has_state_in_workers(raw):
        raise DeepSpeedCleanError("ZenFlow, SuperOffload and Reflow cannot freeze a layer later. Start a new engine.")
    with optimizers.copying_back_afterwards(raw), ExitStack() as undo:
        for optimizer in optimizers.base_optimizers(raw):
            undo.callback(overrides.remove, optimizer, "step")
            overrides.put(optimizer, "step", partial(_step_the_rest, engine, frozen))
        return original(raw, *args, **kwargs)


def _step_the_rest(
    engine: Engine,
    frozen: set[nn.Parameter],
    optimizer: torch.optim.Optimizer,
    step: Callable[..., object],
    /,
    *args: object,
    **kwargs: object,
) -> object:
    parts = {part.flat.data_ptr(): part for part in optimizers.master_parts(anatomy.wrapper_of(engine.raw))}
    skip = _left_out if type(optimizer).__module__.startswith(_ELEMENTWISE) else _put_back
    with ExitStack() as stack:
        for group in optimizer.param_groups:
            for flat in list(group["params"]):
                spans = masters.spans_in(part) if (part := parts.get(flat.data_ptr())) else ()
                if still := [span for param, span in spans if param in frozen and span]:
                    stack.enter_context(skip(optimizer, group, flat, still))
        return step(*args, **kwargs)


@contextmanager
def _put_back(optimizer: object, group: object, flat: torch.Tensor, spans: list[range]) -> Iterator[None]:
    """Keep these spans of the weights, for an optimizer that has to see the whole tensor."""
    views = [flat.data.view(-1)[span.start : span.stop] for span in spans]
    earlier = [view.to(HOST, copy=True) for view in views]
    yield
    for view, values in zip(views, earlier, strict=True):
        view.copy_(values)


@contextmanager
def _left_out(optimizer: Any, group: dict[str, Any], flat: torch.Tensor, spans: list[range]) -> Iterator[None]:
    """Give the optimizer views of what lies between these spans, of the weights and of their state. It copies none."""
    if flat.grad is None:
        yield
        return
    state, params, cuts = optimizer.state[flat], group["params"], list(_between(spans, flat.numel()))

    def piece(values: Any, cut: slice) -> Any:
        is_per_element = torch.is_tensor(values) and values.shape == flat.shape
        if is_per_element and cuts:
            return values.data.view(-1)[cut]
        # With nothing left to update, a scratch element lets the optimizer count the step, as it does on other ranks.
        return (
            values.data.view(-1)[cut].clone()
            if is_per_element
            else values.clone()
            if torch.is_tensor(values)
            else values
        )

    pieces = [(piece(flat, cut), cut) for cut in cuts or [slice(0, 1)]]
    try:
        for weights, cut in pieces:
            weights.grad = piece(flat.grad, cut)
            optimizer.state[weights] = {name: piece(values, cut) for name, values in state.items()}
        group["params"] = [*(each for each in params if each is not flat), *(weights for weights, _ in pieces)]
        yield
        for weights, cut in pieces:
            for name, values in optimizer.state[weights].items():
                if not (torch.is_tensor(values) and values.shape == weights.shape):
                    state[name] = values
                    continue
                if state.get(name) is None:  # This was the first step.
                    state[name] = values.new_zeros(flat.shape)
                if cuts and state[name].view(-1)[cut].data_ptr() != values.data_ptr():
                    state[name].view(-1)[cut] = values
    finally:
        group["params"] = params
        for weights, _ in pieces:
            optimizer.state.pop(weights, None)


def _between(spans: Iterable[range], length: int) -> Iterator[slice]:
    start = 0
    for span in (*sorted(spans, key=lambda span: span.start), range(length, length)):
        if span.start > start:
            yield slice(start, span.start)
        start = span.stop
