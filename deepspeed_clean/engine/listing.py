"""A model's weights under their `state_dict` names, with their whole shapes, and the loops that are reading them."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from .._compat import anatomy, parameters, partitions, quantized
from .._compat.model.slices import Slices
from ..errors import NoWeightsError, OptionError
from ..shards import edits, guards
from .view import Engine, modules_in

_COMPILED = "_orig_mod"
_SILENT_WRAPPERS = (_COMPILED, "_checkpoint_wrapped_module")

# "derived": what `state_dict()` adds by itself, such as a quantized layer's scales.
WeightKind = Literal["parameter", "buffer", "derived"]

_readers: "weakref.WeakSet[Reader]" = weakref.WeakSet()


class OnOneRank(NamedTuple):
    """The rank of a group that has all of a tensor."""

    group: dist.ProcessGroup
    rank: int


@dataclass(frozen=True, eq=False)
class Weight:
    names: tuple[str, ...]  # Several, if it is tied.
    shape: torch.Size
    dtype: torch.dtype
    kind: WeightKind = "parameter"
    is_packed: bool = False  # Quantized data, its scales or extra state, which must never be cast.
    tensor: torch.Tensor | None = None  # This rank's, if it has one.
    split: Slices | OnOneRank | None = None  # Under model parallelism. ZeRO's shards do not count.

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def on_meta(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    @property
    def can_cast(self) -> bool:
        return self.dtype.is_floating_point and self.dtype.itemsize > 1 and not self.is_packed


def _has_module_inside(module: nn.Module) -> bool:
    parallel = nn.parallel.DistributedDataParallel, nn.DataParallel
    return anatomy.is_engine(module) or isinstance(module, parallel)


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside any engines, and the wrappers of DDP, Fabric and `torch.compile`."""
    inner = Engine(model).model if anatomy.is_engine(model) else dict(model.named_children()).get(_COMPILED)
    if inner is None and (_has_module_inside(model) or type(model).__name__ == "_FabricModule"):
        inner = model.get_submodule("module")
    return model if inner is None else unwrapped(inner)


def without_silent_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _SILENT_WRAPPERS)


def namer(model: nn.Module) -> Callable[[str], str]:
    """Return a function that takes the wrappers inside this model out of a name."""
    paths = [path for path, module in model.named_modules(remove_duplicate=False) if _has_module_inside(module)]
    prefixes = [f"{without_silent_wrappers(path)}.module." for path in reversed(paths)]

    def plain(name: str) -> str:
        name = without_silent_wrappers(name)
        for prefix in prefixes:
            if name.startswith(prefix):
                name = prefix.removesuffix("module.") + name.removeprefix(prefix)
        return name

    return plain


def of(model: nn.Module) -> list[Weight]:
    """Return this rank's weights, in the order of the `state_dict`."""
    for param in model.parameters():
        if not partitions.is_partitioned(param):
            quantized.undo_repacking(param)
    with guards.listing_names():
        state = model.state_dict(keep_vars=True)
    plain, modules = namer(model), modules_in(model)
    kinds: dict[int, WeightKind] = {id(each): "buffer" for each in model.buffers()}
    kinds.update({id(each): "parameter" for each in model.parameters()})
    layers = set(quantized.layers_among(modules))
    in_layers = tuple(path and f"{plain(path)}." for path, module in model.named_modules() if module in layers)
    packed = quantized.never_cast(list(layers))
    names: dict[object, list[str]] = {}
    for key, tensor in state.items():
        if isinstance(tensor, torch.Tensor):
            names.setdefault(id(tensor) if id(tensor) in kinds else key, []).append(key)
    weights = []
    for keys in names.values():
        tensor, name = state[keys[0]], plain(keys[0])
        kind = kinds.get(id(tensor), "derived")
        is_packed = name.startswith(in_layers) if kind == "derived" else tensor in packed and not name.endswith("bias")
        is_packed |= name.endswith("_extra_state")
        shape = partitions.whole_shape(tensor)
        weights.append(Weight(tuple(map(plain, keys)), shape, tensor.dtype, kind, is_packed, tensor))
    _check(model, weights)
    return weights


def _check(model: nn.Module, weights: list[Weight]) -> None:
    is_sharded = functools.cache(lambda: any(map(partitions.is_partitioned, model.parameters())))
    for weight in weights:
        assert weight.tensor is not None
        if weight.tensor.is_meta or parameters.has_lost_its_shard(weight.tensor):
            raise NoWeightsError(f"{weight.name!r} has no values: it is on the meta device, or was emptied by hand.")
        if weight.kind == "derived" and not weight.shape.numel() and not weight.is_packed and is_sharded():
            raise OptionError(
                f"This model's state_dict() computes {weight.name!r}, and under ZeRO-3 the result is empty. "
                "Call deepspeed_clean.release(model) first."
            )


class Unit(NamedTuple):
    """Weights that are gathered together, and what is made of them."""

    inputs: Sequence[Weight]
    outputs: Sequence[Weight]
    compute: Callable[[list[torch.Tensor]], list[torch.Tensor]] | None = None  # It may overwrite its arguments.


def cast_values(name: str, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return the values in that dtype, and raise if it has no number near one of them."""
    if not (values.is_floating_point() and dtype.is_floating_point and values.numel()):
        return values.to(dtype)
    limits = torch.finfo(dtype)
    if torch.finfo(values.dtype).max <= limits.max:
        return values.to(dtype)
    lowest, highest = torch.stack(values.aminmax()).tolist()
    if not (limits.min <= lowest and highest <= limits.max):  # Also if there is a NaN.
        finite = values.isfinite()
        # A mask filled with fp32's lowest number lies just beyond bf16's range, within its rounding.
        if (finite & (values.abs() / (1 + limits.eps) > limits.max)).any():
            raise OptionError(f"{name!r} has values that are too large for {dtype}.")
        wide = values.to(torch.promote_types(values.dtype, torch.float32))
        values = torch.where(finite, wide.clamp(limits.min, limits.max), wide)
    return values.to(dtype)


class Reader:
    def __init__(self, tensors: Iterable[torch.Tensor | None]) -> None:
        self.tensors, self.is_outdated = set(tensors), False
        _readers.add(self)


def note_writing(tensors: Iterable[torch.Tensor]) -> None:
    """Tell the loops over these tensors, and autocast, that what they have read is out of date."""
    written = set(tensors)
    for reader in list(_readers):
        reader.is_outdated |= not written.isdisjoint(reader.tensors)
    edits.forget(written)
    torch.clear_autocast_cache()
