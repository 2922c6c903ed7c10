"""Makes `GatheredParameters` work after a failed forward pass, and with a prefetch in flight."""

import logging
from collections.abc import Callable
from contextlib import ExitStack

from deepspeed.runtime.zero.partition_parameters import GatheredParameters

from .._compat import blocks, module_stack, partitions, pytorch
from ..engine import registry
from ..engine.events import wrap

_log = logging.getLogger("deepspeed_clean")


def apply(undo: ExitStack) -> None:
    if blocks.NEEDS_REGISTRY:
        undo.enter_context(blocks.REGISTRY.kept())
    wrap(undo, GatheredParameters, "__enter__", _enter)
    wrap(undo, GatheredParameters, "__exit__", _exit)


def _finish_prefetches(block: GatheredParameters) -> None:
    """Wait for the block's parameters that are in flight.

    DeepSpeed skips a parameter in flight on the way in, so that it has no values, and asserts on the way out.
    """
    in_flight = list(filter(partitions.is_in_flight, blocks.parameters_of(block)))
    if in_flight:
        registries = partitions.prefetch_registries(engine.model for engine in registry.find())
        for param in in_flight:
            partitions.finish_prefetch(param, registries)


def _enter(original: Callable[..., object], block: GatheredParameters) -> object:
    blocks.REGISTRY.add(block)
    _finish_prefetches(block)
    return original(block)


def _exit(original: Callable[..., object], block: GatheredParameters, *error: object) -> object:
    try:
        _finish_prefetches(block)
        if not module_stack.is_forward_running() and not pytorch.is_backward_running():
            for param in blocks.parameters_of(block):
                partitions.forget_users(param)  # Any that are listed were cut short by an exception.
        return original(block, *error)
    except Exception:
        if not error or error[0] is None:
            raise
        _log.exception("Leaving GatheredParameters failed too. The first error follows.")
        return False
