"""`FWD_MODULE_STACK`: a process-wide list with the root of every ZeRO-3 model, and above those the running modules."""

import sys
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

from deepspeed.runtime.zero import parameter_offload
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from torch import nn

_STACK: list[object] = parameter_offload.FWD_MODULE_STACK
_ENTRY = "_deepspeed_clean_stack_entry"


def _is_weak(entry: object) -> bool:
    return type(entry) in weakref.ProxyTypes


def _drop(entry: object) -> None:
    # By identity: comparing a dead proxy raises.
    for index in reversed([index for index, found in enumerate(_STACK) if found is entry]):
        del _STACK[index]


def models() -> list[Any]:
    """Return the model of each ZeRO-3 engine, perhaps as a proxy, and any modules that are running."""
    return list(_STACK)


def remove(modules: Iterable[nn.Module]) -> None:
    states = {id(vars(module)) for module in modules}  # A proxy has its module's `__dict__`.
    for entry in [entry for entry in _STACK if id(getattr(entry, "__dict__", None)) in states]:
        _drop(entry)


def weaken_root(offload: DeepSpeedZeRoOffload) -> None:
    """Replace an engine's entry with one that does not keep the model alive, and that goes when the model does."""
    for index in reversed(range(len(_STACK))):
        if _STACK[index] is offload.module:
            _STACK[index] = weakref.proxy(offload.module, _drop)
            vars(offload)[_ENTRY] = _STACK[index]
            return


def is_weakened(offload: DeepSpeedZeRoOffload) -> bool:
    return _ENTRY in vars(offload)


def remove_root(offload: DeepSpeedZeRoOffload) -> None:
    _drop(getattr(offload, "__dict__", {}).pop(_ENTRY, None))


def is_forward_running() -> bool:
    """Return whether a module is running. The answer is right once every root is weak."""
    return bool(_STACK) and not _is_weak(_STACK[-1])


def depth() -> int:
    """Return how many modules are running."""
    return sum(not _is_weak(entry) for entry in _STACK)


def unwind_to(running: int) -> None:
    while depth() > running and is_forward_running():
        _STACK.pop()


def cut_back_to(earlier: Iterable[object]) -> None:
    """Remove the modules that have started since `models()` gave this list. A root is on it once while it rests."""
    counts = Counter(map(id, earlier))
    for index in reversed(range(len(_STACK))):
        entry = _STACK[index]
        if not _is_weak(entry) and sum(found is entry for found in _STACK) > counts[id(entry)]:
            del _STACK[index]


def _after_forward(module: nn.Module, args: object, output: object) -> None:
    if output is None and sys.exc_info()[0] is not None and _STACK and _STACK[-1] is module:
        _STACK.pop()
        if "ds_inflight_param_registry" in vars(module):  # The root.
            end_forward(module)


def pop_on_error(offload: DeepSpeedZeRoOffload) -> None:
    """Hook the modules so that each leaves the stack even when its forward raises.

    That happens in every step of non-reentrant checkpointing, which ends a recomputation with an exception.
    """
    for module in offload.module.modules():
        offload.forward_hooks.append(module.register_forward_hook(_after_forward, always_call=True))


def end_forward(model: nn.Module) -> None:
    """Stop ZeRO-3 from gathering every parameter that is merely looked at, after a forward pass that raised."""
    for module in model.modules():
        if hasattr(module._parameters, "_in_forward"):
            module._parameters._in_forward = False
