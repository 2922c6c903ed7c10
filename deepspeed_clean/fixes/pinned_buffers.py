"""Gives DeepSpeed host buffers, in place of PyTorch's pinned blocks, for what it offloads for an engine's life."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import torch

from .._compat import accelerator, pytorch
from ..distributed import SHORT_WAIT
from ..engine.events import CONSTRUCTION, MethodCall, wrap
from ..memory import copying, host_buffer, pages

_is_long_lived = ContextVar("is_long_lived", default=False)


def apply(undo: ExitStack) -> None:
    if not host_buffer.can_pin():
        return
    CONSTRUCTION.observe(undo, _around_construction)
    for method in accelerator.LONG_LIVED:
        wrap(undo, *method, _for_long)
    wrap(undo, *accelerator.pins_a_copy(), _pin)
    wrap(undo, *accelerator.OPTIMIZER_SWAP_BUFFERS, _make_swap_buffers)


@contextmanager
def _around_construction(call: MethodCall) -> Iterator[None]:
    token = _is_long_lived.set(True)
    try:
        with host_buffer.freed_in_background():  # ZeRO-3 pins each shard, and drops it when it has flattened them.
            yield
    finally:
        _is_long_lived.reset(token)
    host_buffer.finish_freeing(SHORT_WAIT)


def _for_long(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    token = _is_long_lived.set(True)
    try:
        return original(*args, **kwargs)
    finally:
        _is_long_lived.reset(token)


def _pinned_like(example: torch.Tensor, shape: torch.Size) -> torch.Tensor | None:
    """Return pinned zeros, or None if DeepSpeed should pin in its own way."""
    nbytes = shape.numel() * example.element_size()
    if not _is_long_lived.get() or nbytes < pages.HUGE_PAGE:
        return None
    if os.environ.get("DEEPSPEED_CLEAN_PINNING") == "0" or accelerator.has_chosen_pinning():
        return None
    if not host_buffer.is_pinned(buffer := host_buffer.allocate(nbytes)):
        return None
    return buffer.view(example.dtype).view(shape).data


def _pin(
    original: Callable[..., object], accelerator: object, /, tensor: torch.Tensor, *args: object, **kwargs: object
) -> object:
    is_plain = tensor.is_cpu and pytorch.is_ordinary(tensor) and tensor.is_contiguous() and not tensor.requires_grad
    if not is_plain or tensor.is_pinned() or (pinned := _pinned_like(tensor, tensor.shape)) is None:
        return original(accelerator, tensor, *args, **kwargs)
    copying.copy([(pinned, tensor)])
    return pinned


def _make_swap_buffers(original: Callable[..., None], manager: Any, /, *args: Any, **kwargs: Any) -> None:
    """Give the optimizer's swapper host buffers.

    Newer releases take NVMe's buffers from their I/O library, which locks them and does not register them. The
    parameters' buffers stay so: DeepSpeed reads the next file into one as soon as it has started to copy from it,
    which is safe only because a copy from memory that is not registered has ended by then.
    """
    if not hasattr(handle := kwargs.get("aio_handle", ()), "is_pinned"):
        return original(manager, *args, **kwargs)

    def allocate(numel: int, example: torch.Tensor) -> Any:
        pinned = _pinned_like(example, torch.Size([numel]))
        return (
            pinned if pinned is not None and handle.is_pinned(pinned) else handle.new_cpu_locked_tensor(numel, example)
        )

    stand_in = SimpleNamespace(new_cpu_locked_tensor=allocate, free_cpu_locked_tensor=handle.free_cpu_locked_tensor)
    return original(manager, *args, **kwargs | {"aio_handle": stand_in})
