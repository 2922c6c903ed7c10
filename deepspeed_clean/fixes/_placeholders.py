"""The tensors that stand for a ZeRO-3 parameter at rest, and the question of who is asking for one."""

import sys
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree

from .._compat import HOST, accelerator, partitions, pytorch
from ..errors import NoWeightsError
from ..weights import whole

# These names end as those of in-place operations do, and leave the values alone.
_NOT_EDITS = {"as_strided_", "detach_", "rename_", "requires_grad_", "resize_", "resize_as_", "set_", "share_memory_"}
_NOT_EDITS |= {"squeeze_", "swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_"}
OPERATORS = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__", "__setitem__")
_READING = "Reading the values of a ZeRO-3 model's state_dict()"


def is_edit(name: str) -> bool:
    return name in OPERATORS or (name.endswith("_") and not name.endswith("__") and name not in _NOT_EDITS)


def caller(through: Collection[str] = ()) -> tuple[str, str]:
    """Return the package and function that called PyTorch or a fix. Functions with these names count as PyTorch's."""
    frame = sys._getframe(1)
    while frame.f_back:
        module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        is_wrapper = module.startswith(("torch.", "deepspeed_clean.fixes.", "deepspeed_clean.engine.events"))
        if not is_wrapper and function not in through:
            break
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0], frame.f_code.co_name


def _parameter_of(value: object) -> torch.Tensor | None:
    if isinstance(value, EmptyData | LazyWeight):
        return value.param
    return value if isinstance(value, nn.Parameter) and partitions.is_partitioned(value) else None


def values_of(value: Any, action: str, device: torch.device | None = None) -> Any:
    """May need every rank. Returns the whole values that an argument stands for, and any other argument itself."""
    if (param := _parameter_of(value)) is None:
        return value
    if isinstance(value, LazyWeight) and value.gathered is not None:
        return value.gathered
    if partitions.is_placeholder(param):
        return whole.gather([param], device or accelerator.device(), action)[0]
    if isinstance(value, LazyWeight) and value.shape != param.shape:
        raise NoWeightsError("The model that this state_dict() came from no longer has these weights.")
    return param.detach()


def edit(function: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, object]) -> object:
    """May need every rank. Runs an in-place operation on whole values, and writes its result to the shards."""
    action = f"{function.__name__} on a ZeRO-3 parameter"
    first = _pytree.tree_leaves(args[0])
    targets = [param for param in map(_parameter_of, first) if param is not None]
    for each in _pytree.tree_leaves((args[1:], kwargs)) if targets and function.__name__ != "__setitem__" else ():
        if isinstance(each, torch.Tensor) and _parameter_of(each) is None and not each.numel():
            raise NoWeightsError(
                f"{action} was given an empty tensor, which is what a copy of a parameter at rest is. Take copies "
                "from the model's state_dict(), on every rank. Nothing was changed."
            )
    for each in first:
        if isinstance(each, LazyWeight):
            each.gathered = None
    with whole.editing(targets, action):
        given, named = _pytree.tree_map(lambda value: values_of(value, action), (args, kwargs))
        function(*given, **named)
    return args[0]


class EmptyData(torch.Tensor):
    """The `data` of a parameter at rest. It reads as empty, but in-place operations on it reach the shards."""

    param: torch.Tensor

    @classmethod
    def of(cls, param: torch.Tensor, empty: torch.Tensor) -> "EmptyData":
        data = empty.as_subclass(cls)
        data.param = param
        return data

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        name = getattr(func, "__name__", "")
        if args and is_edit(name) and not all(map(_is_plain_and_empty, _pytree.tree_leaves(args[0]))):
            return edit(func, args, kwargs or {})
        if name == "detach":
            return args[0]
        with pytorch.without_subclasses():
            return func(*args, **kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.new_empty(self.shape).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.new_empty(self.shape)


def _is_plain_and_empty(value: object) -> bool:
    return isinstance(value, torch.Tensor) and _parameter_of(value) is None and not value.numel()


class LazyWeight(torch.Tensor):
    """An entry of a `state_dict`. It has the whole shape, and each use of its values gathers them."""

    param: torch.Tensor
    gathered: torch.Tensor | None  # Once its address has been asked for, the values must stay there.

    @classmethod
    def of(cls, param: torch.Tensor) -> "LazyWeight":
        weight = pytorch.without_storage(cls, partitions.whole_shape(param), param.dtype, accelerator.device())
        weight.param, weight.gathered = param, None
        return weight

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        name = getattr(func, "__name__", "")
        if args and is_edit(name):
            return edit(func, args, kwargs or {})
        if args and isinstance(weight := args[0], cls):
            if name == "detach":
                return weight
            if name in ("data_ptr", "untyped_storage", "storage") and partitions.is_placeholder(weight.param):
                weight.gathered = values_of(weight, _READING, HOST)
            if name in ("data_ptr", "untyped_storage", "storage", "numpy", "tolist", "cpu", "contiguous", "__array__"):
                return func(values_of(weight, _READING), *args[1:], **kwargs or {})
        with pytorch.without_subclasses():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:  # type: ignore[override]
        given, named = _pytree.tree_map_only(cls, lambda each: values_of(each, _READING), (args, kwargs or {}))
        return func(*given, **named)

    @property
    def data(self) -> torch.Tensor:  # type: ignore[override]
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a ZeRO-3 weight of shape {tuple(self.shape)}, {self.dtype}, which every rank can read together>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return values_of(self, _READING, HOST).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.clone()
