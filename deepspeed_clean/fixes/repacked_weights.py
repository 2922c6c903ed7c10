"""Keeps bitsandbytes from repacking a 4-bit weight that ZeRO-3 has sharded.

To evaluate on a CPU with AVX512-BF16 it reorders the weight and its scales. ZeRO-3 then drops the gathered weight, and
from then on the layer reads the unchanged shards in the wrong order.
"""

from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from .._compat import accelerator, partitions, quantized
from ..engine.events import apply_on_import, wrap


def apply(undo: ExitStack) -> None:
    if accelerator.is_cpu():
        apply_on_import(undo, "bitsandbytes.nn.modules", _wrap_layer)


def _wrap_layer(undo: ExitStack, module: ModuleType) -> None:
    wrap(undo, module.Linear4bit, "forward", _forward)


def _forward(original: Callable[..., object], layer: Any, /, *args: object, **kwargs: object) -> object:
    if not (vars(layer).get(quantized.MAY_REPACK) and partitions.is_partitioned(layer.weight)):
        return original(layer, *args, **kwargs)
    try:
        setattr(layer, quantized.MAY_REPACK, False)
        return original(layer, *args, **kwargs)
    finally:
        setattr(layer, quantized.MAY_REPACK, True)
