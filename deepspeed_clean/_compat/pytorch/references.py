"""The references of tensors and autograd nodes, which run through C++ where the collector does not see them.

Everything is read through PyTorch's base class, so no subclass's property or `__torch_function__` runs.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch.autograd.function import BackwardCFunction
from torch.multiprocessing.reductions import StorageWeakRef

TENSOR = torch._C.TensorBase
_SAVED = "_raw_saved_"
ARRAY = numpy.ndarray


def _read(tensor: torch.Tensor, name: str) -> object:
    # Asking for `grad_fn` raises for a view that was made under `no_grad` and whose base has changed since.
    with contextlib.suppress(RuntimeError), torch._C.DisableTorchFunction():
        return vars(TENSOR)[name].__get__(tensor)
    return None


def is_node_class(kind: type) -> bool:
    """Return whether this is a class of autograd nodes. PyTorch's own share no base class."""
    own = type.__dict__["__dict__"].__get__(kind)
    return issubclass(kind, BackwardCFunction) or ("next_functions" in own and "_sequence_nr" in own)


def of_tensor(tensor: torch.Tensor) -> Iterator[tuple[str, Any]]:
    names = ["_base", "grad_fn", "_backward_hooks", "_post_accumulate_grad_hooks"]
    if _read(tensor, "is_leaf") or _read(tensor, "retains_grad"):  # Otherwise reading it warns.
        names.append("grad")
    return ((f".{name}", found) for name in names if (found := _read(tensor, name)) is not None)


def of_array(array: Any) -> Iterator[tuple[str, Any]]:
    """Yield what an array refers to.

    `tensor.numpy()` keeps its tensor as `base`, and NumPy does not tell the collector.
    """
    if array.base is not None:
        yield ".base", array.base


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith(_SAVED)]


def saved_by(node: object) -> Iterator[tuple[str, Any]]:
    """Yield what a node has saved for the backward pass, still packed: unpacking could recompute a checkpoint."""
    kind: type = type(node)
    for name in _saved_names(kind):
        with contextlib.suppress(RuntimeError):  # A backward pass has freed them.
            saved = getattr(node, name)
            yield from ((name.removeprefix(_SAVED), each) for each in (saved if type(saved) is tuple else (saved,)))


def plainly_saved_by(node: object) -> Iterator[tuple[Any, torch.Tensor]]:
    """Yield the slots that no hook has packed, each with its tensor. Older releases of PyTorch show none."""
    for _, saved in saved_by(node):
        if getattr(saved, "unpack_hook", None) is None and (tensor := getattr(saved, "data", None)) is not None:
            yield saved, tensor


def of_node(node: Any) -> Iterator[tuple[str, Any]]:
    name = type(node).__name__
    with contextlib.suppress(RuntimeError):  # The graph is gone, and only its `ctx` object is left.
        yield from (("", source) for source, _ in node.next_functions if source is not None)
    if name == "AccumulateGrad":
        yield "<leaf of the graph>", node.variable
    for slot, saved in saved_by(node):
        for found in (getattr(saved, "data", None), getattr(saved, "unpack_hook", None)):
            if found is not None:
                yield f"<saved by {name} as {slot}>", found


def storage_id(thing: object) -> int | None:
    """Return the same number as `pytorch.storage_id`, for a tensor or a storage."""
    if type(thing) is torch.UntypedStorage:
        return int(thing._cdata)
    with contextlib.suppress(RuntimeError):  # Sparse and wrapper tensors have none.
        return int(torch._C._storage_address(thing))  # type: ignore[attr-defined]
    return None


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    with contextlib.suppress(RuntimeError), torch._C.DisableTorchFunction():
        return TENSOR.untyped_storage(tensor)  # type: ignore[arg-type,unused-ignore]
    return None


def revive(reference: StorageWeakRef) -> torch.UntypedStorage | None:
    return torch.UntypedStorage._new_with_weak_ptr(reference.cdata)


def tensors_on(storage: torch.UntypedStorage) -> int | None:
    """Return how many tensors use a storage, those without a Python object too.

    Older CPU builds of PyTorch do not say.
    """
    count = getattr(torch._C, "_storage_Use_Count", None)
    return count and int(count(storage._cdata)) - 1


def native_holders(tensor: torch.Tensor) -> int:
    """Return how many references to a tensor there are in C++."""
    with torch._C.DisableTorchFunction():
        return int(TENSOR._use_count(tensor)) - 1  # type: ignore[attr-defined]
