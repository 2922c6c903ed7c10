"""Reaching the objects that DeepSpeed keeps only in closures."""

from collections.abc import Iterator
from types import CellType, FunctionType

# Layers of tensor and sequence parallelism, and the profiler, hook a model from other modules.
_ENGINE_MODULES = (
    "deepspeed.runtime.",
    "deepspeed.inference.engine",
    "deepspeed.utils.nvtx",
    "deepspeed_clean._compat.",
    "deepspeed_clean.fixes.",
)


def cells(function: object, depth: int = 2) -> Iterator[tuple[CellType, object]]:
    """Yield the filled cells of a function and of the functions that it wraps, each with its contents."""
    if not isinstance(function, FunctionType):
        return
    for cell in function.__closure__ or ():
        try:
            contents = cell.cell_contents
        except ValueError:  # The cell is empty.
            continue
        yield cell, contents
        if depth and isinstance(contents, FunctionType):
            yield from cells(contents, depth - 1)


def is_deepspeeds(thing: object) -> bool:
    """Return whether a function or class was defined by DeepSpeed."""
    name = getattr(thing, "__module__", None)
    return type(name) is str and (name.startswith("deepspeed.") or name == "deepspeed")


def is_engine_hook(hook: object) -> bool:
    """Return whether an engine or its optimizer registered the hook, or `patch()` did for one."""
    name = getattr(hook, "__module__", None)
    return type(name) is str and name.startswith(_ENGINE_MODULES)
