"""A model's weights under its `state_dict` names, with their whole shapes. No values are read."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from .._compat import anatomy, parameters, partitions, quantized
from .._compat.model.slices import Slices
from ..engines import registry
from ..errors import NoWeightsError, OptionError
from . import guards

_COMPILED = "_orig_mod"
_SILENT_WRAPPERS = (_COMPILED, "_checkpoint_wrapped_module")

# "derived": what `state_dict()` adds by itself, such as a quantized layer's scales.
Kind = Literal["parameter", "buffer", "derived"]


class Owner(NamedTuple):
    """The rank of a group that has all of a tensor."""

    group: Any
    rank: int


@dataclass(frozen=True, eq=False)
class Weight:
    names: tuple[str, ...]  # Several, if it is tied.
    shape: torch.Size
    dtype: torch.dtype
    kind: Kind = "parameter"
    is_packed: bool = False  # Quantized data, its scales or extra state, which must never be cast.
    tensor: torch.Tensor | None = None  # This rank's, if it has one.
    split: Slices | Owner | None = None  # Under model parallelism. ZeRO's shards do not count.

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
    """The model inside any engines, and the wrappers of DDP, Fabric and `torch.compile`."""
    inner = registry.model_of(model) if anatomy.is_engine(model) else dict(model.named_children()).get(_COMPILED)
    if anatomy.is_engine(model) and inner is None:
        raise NoWeightsError("This engine has no model: its `module` was removed. Pass the model.")
    if inner is None and (_has_module_inside(model) or type(model).__name__ == "_FabricModule"):
        inner = model.get_submodule("module")
    return model if inner is None else unwrapped(inner)


def without_silent_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _SILENT_WRAPPERS)


def namer(model: nn.Module) -> Callable[[str], str]:
    """What takes the wrappers inside this model out of a name."""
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
    """This rank's, in the order of the `state_dict`."""
    for name, param in model.named_parameters():
        if partitions.is_partitioned(param) and quantized.is_repacked_unlike_its_shard(param):
            raise OptionError(
                f"bitsandbytes has repacked {name!r} to evaluate on this CPU, which ZeRO-3's shards do not follow. "
                "deepspeed_clean.release(model) repairs that, and patch() prevents it."
            )
        if not partitions.is_partitioned(param):
            quantized.undo_repacking(param)
    with guards.listing_names():
        state = model.state_dict(keep_vars=True)
    plain, modules = namer(model), registry.modules_in(model)
    kinds: dict[int, Kind] = {id(each): "buffer" for each in model.buffers()}
    kinds.update({id(each): "parameter" for each in model.parameters()})
    layers = set(quantized.layers_among(modules))
    in_layers = tuple(f"{plain(path)}." * bool(path) for path, module in model.named_modules() if module in layers)
    packed = quantized.never_cast(list(layers))
    names: dict[Any, list[str]] = {}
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
        if partitions.is_transposed(weight.tensor):
            raise OptionError("ZenFlow has transposed this model's shards. Call deepspeed_clean.release(model) first.")
        if weight.kind == "derived" and not weight.shape.numel() and not weight.is_packed and is_sharded():
            raise OptionError(
                f"This model's state_dict() computes {weight.name!r}, and under ZeRO-3 the result is empty. "
                "Call deepspeed_clean.release(model) first."
            )
