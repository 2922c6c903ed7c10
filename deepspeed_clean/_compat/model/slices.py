"""What DeepSpeed records of how tensor, expert and pipeline parallelism have split a model."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from deepspeed.moe.sharded_moe import MOELayer
from deepspeed.runtime.pipe.module import PipelineModule, TiedLayerSpec
from torch import nn

from .. import closures
from ..zero3 import partitions

_RECORD = "ds_autotp_universal_checkpoint_meta"
# These inherit the record of a plain split, and then split in another way.
_MISRECORDED = ("conv_LinearLayer", "Conv_LinearALlreduce", "Yuan_LinearAllreduce", "Yuan_LinearLayer")
EXPERT_LIST = "experts.deepspeed_experts"


class Slices(NamedTuple):
    """A whole tensor as a row of slices along one dimension. Each rank has its own ones joined, in that order."""

    group: dist.ProcessGroup
    dim: int
    owners: tuple[int, ...]  # By their rank in the group.
    lengths: tuple[int, ...]

    def whole_shape(self, own: torch.Size) -> torch.Size:
        return torch.Size([*own[: self.dim], sum(self.lengths), *own[self.dim + 1 :]])

    def own_lengths(self) -> list[int]:
        return [length for owner, length in zip(self.owners, self.lengths, strict=True) if owner == self.group.rank()]


class UnrecordedError(Exception):
    """The split cannot be undone. The text says what is in the way."""


def _group(found: Any) -> dist.ProcessGroup:
    if found is None:
        raise UnrecordedError("it has no engine, and so no process group")
    return found  # type: ignore[no-any-return]


def of_tensor_parallelism(modules: Iterable[nn.Module]) -> dict[torch.Tensor, Slices]:
    modules = list(modules)
    layers = [module for module in modules if closures.is_deepspeeds(type(module))]
    groups = [group for layer in layers if (group := vars(layer).get("mp_group")) is not None and group.size() > 1]
    if not groups:
        raise UnrecordedError("it was not split by AutoTP")
    found: dict[torch.Tensor, Slices] = {}
    for module in modules:
        is_split = vars(module).get("mp_group") in groups or hasattr(module, "shard_by_oc")
        for param in module.parameters(recurse=False):
            record = vars(param).get(_RECORD, {})
            if (record or is_split) and not record.get("replicated"):
                slices = _recorded(record, groups[0]) if record and type(module).__name__ not in _MISRECORDED else None
                if slices is None or not _fits(slices, partitions.whole_shape(param), record["original_shape"]):
                    raise UnrecordedError(f"DeepSpeed does not record how its {type(module).__name__} was split")
                found[param] = slices
    return found


def _recorded(record: dict[str, Any], group: dist.ProcessGroup) -> Slices | None:
    """Return the slices that a record describes, if it is plain.

    A fused weight, such as one of query, key and value, has a list of widths for each of its parts.
    """
    widths = record.get("sub_param_shard_widths") or [record.get("partition_sizes") or ()]
    is_plain = record["logical_shape"] == record["original_shape"] and record["partition_dim"] is not None
    if not is_plain or any(len(part) != group.size() for part in widths):
        return None
    lengths = tuple(int(length) for part in widths for length in part)
    return Slices(group, record["partition_dim"], tuple(range(group.size())) * len(widths), lengths)


def _fits(slices: Slices, own: torch.Size, whole: Any) -> bool:
    return slices.whole_shape(own) == tuple(whole) and own[slices.dim] == sum(slices.own_lengths())


def of_stacked_experts(modules: Iterable[nn.Module]) -> dict[torch.Tensor, Slices]:
    """Return how AutoEP has sliced the experts' weights.

    AutoEP keeps a rank's experts in the first dimension of each weight.
    """
    found: dict[torch.Tensor, Slices] = {}
    for layer in modules:
        if type(layer).__name__ == "AutoEPMoELayer" and (state := vars(layer))["ep_size"] > 1:
            group, count = _group(state.get("ep_group")), state["num_local_experts"]
            for param in layer.get_submodule("experts").parameters():
                if partitions.whole_shape(param)[0] != count:
                    raise UnrecordedError("its experts are not stacked")
                found[param] = Slices(group, 0, tuple(range(group.size())), (count,) * group.size())
    return found


def listed_experts(module: nn.Module) -> tuple[dist.ProcessGroup, int] | None:
    """Return the group of a `MoE` layer's core, and how many experts each rank has, numbered from 0 on each."""
    if isinstance(module, MOELayer) and module.ep_size > 1:
        return _group(module.ep_group), module.num_local_experts
    return None


def pipeline_group(model: nn.Module) -> dist.ProcessGroup:
    if not isinstance(model, PipelineModule):
        raise UnrecordedError("the PipelineModule is only a part of it")
    if model._grid.get_slice_parallel_world_size() > 1:
        raise UnrecordedError("its stages are split by tensor parallelism too")
    return _group(vars(model._grid).get("pp_proc_group"))


def untied_in_tied_layers(model: Any) -> dict[str, str]:
    """Return names by layer number for a tied layer's weights other than the shared `tied_weight_attr`."""
    found: dict[str, str] = {}
    for number in range(model._local_start, model._local_stop):
        if isinstance(spec := model._layer_specs[number], TiedLayerSpec):
            tied = model.tied_weight_attrs[spec.key]
            for name in model.tied_modules[spec.key].state_dict().keys() - ([tied] if isinstance(tied, str) else tied):
                found.setdefault(f"tied_modules.{spec.key}.{name}", f"{number}.{name}")
    return found
