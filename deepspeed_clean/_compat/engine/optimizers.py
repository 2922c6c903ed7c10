"""DeepSpeed's optimizer wrappers: where they keep master weights, gradients and state, and how to reset those."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from torch import nn

from ...reports import ROLES, Role
from ..model import fp8
from ..zero3 import partitions
from . import anatomy, progress

MASTER_NAMES = _ZERO3, _ZERO12, _BF16, _FUSED, _UNFUSED = (
    "fp32_partitioned_groups_flat",
    "single_partition_of_fp32_groups",
    "fp32_groups_flat_partition",
    "fp32_groups_flat",
    "fp32_groups",
)

_WEIGHT_BUFFERS = ("fp16_partitioned_groups_flat", "bit16_groups_flat", "bf16_groups_flat", "fp16_groups_flat")
_COPIES_EARLY = "_can_copy_back_from_cpu_adam"
_ACCUMULATED = "_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition"

# The first that matches counts. Patterns, not names, so that a renamed or new buffer usually lands right.
_PATTERNS: tuple[tuple[str, Role], ...] = (
    ("|".join(f"^{name}$" for name in (*MASTER_NAMES, "param_groups")), "master_weights"),
    ("^state$", "optimizer_state"),
    ("ipg|bucket", "buckets"),
    ("buffer.*offload|offload.*buffer|swapper|pin(ned)?_.*buffer", "offload_buffers"),
    ("grad(?!_norm)", "gradients"),
    ("^lp_param_buffer|flat_cpu_memory|(bit16|bf16|fp16)_.*groups", "weights"),
)

# Their state is all in `state`, and is made in the first step. Adagrad is the exception.
_KNOWN_PACKAGES = ("torch.optim.", "deepspeed.ops.", "bitsandbytes.", "transformers.", "apex.")
_GRADIENTS = (
    *("averaged_gradients", "all_grad_tensors", "accumulated_grads_in_cpu", "grad_partitions_flat_buffer"),
    *("grad_partitions_flat_buffers", "norm_for_param_grads", "inf_or_nan_tracker"),
)


class MasterPart(NamedTuple):
    """This rank's part of the master weights of some parameters."""

    params: Sequence[nn.Parameter]
    flat: torch.Tensor
    group: dist.ProcessGroup | None = None  # Below ZeRO-3, the ranks whose parts make up one flat buffer.
    offsets: Sequence[int] | None = None  # Of each parameter in that buffer. None: they lie back to back.


def has_zero3_layout(wrapper: anatomy.WrapperAttributes) -> bool:
    """Return whether each part is a row of shards."""
    return _ZERO3 in wrapper


def is_swapped(wrapper: anatomy.WrapperAttributes) -> bool:
    return bool(wrapper.get("swap_optimizer"))


def master_parts(wrapper: anatomy.WrapperAttributes) -> Iterator[MasterPart]:
    name = next((name for name in MASTER_NAMES if name in wrapper), None)
    if name is None or wrapper.get("zenflow"):  # It updates some columns in 16 bits only, so its copy is not whole.
        return
    if name in (_ZERO3, _FUSED):
        yield from map(MasterPart, wrapper["fp16_groups"], wrapper[name])
    elif name == _UNFUSED:
        for params, copies in zip(wrapper["fp16_groups"], wrapper[name], strict=False):
            yield from (
                MasterPart([param], fp8.values_of(copy).data) for param, copy in zip(params, copies, strict=True)
            )
    else:
        # `_hp_mapping` is no guide: it ignores the order that `round_robin_gradients` gives the flat buffer.
        groups = wrapper["round_robin_bit16_groups" if name == _ZERO12 else "bf16_groups"]
        offsets = wrapper.get("round_robin_bit16_offsets")
        for index, flat in enumerate(wrapper[name]):
            ranks = wrapper["real_dp_process_group"][index] or dist.group.WORLD
            yield MasterPart(groups[index], flat, ranks, offsets and offsets[index])


def weight_buffers(wrapper: anatomy.WrapperAttributes) -> list[torch.Tensor | None]:
    """Return the flat buffer into which each master part is copied after an update. None: it is on NVMe.

    Under ZeRO-3 the shards view it, and otherwise the parameters do.
    """
    if _UNFUSED in wrapper:
        return [fp8.values_of(param).data.reshape(-1) for group in wrapper["fp16_groups"] for param in group]
    return next((list(wrapper[name]) for name in _WEIGHT_BUFFERS if wrapper.get(name)), [])


def base_optimizers(engine: DeepSpeedEngine) -> list[torch.optim.Optimizer]:
    """Return the optimizers that DeepSpeed's wrapper hands its master weights to."""
    found = map(anatomy.wrapper_of(engine).get, ("optimizer", "backup_optimizer"))
    return [each for each in found if isinstance(each, torch.optim.Optimizer)]


@contextlib.contextmanager
def copying_back_afterwards(engine: DeepSpeedEngine) -> Iterator[None]:
    """Have ZeRO-3 copy weights to the GPU after the CPU's Adam. Copying meanwhile works only for one flat tensor."""
    wrapper = anatomy.wrapper_of(engine)
    try:
        wrapper[_COPIES_EARLY] = lambda _: False
        yield
    finally:
        del wrapper[_COPIES_EARLY]


def mend_frozen_gradients(engine: DeepSpeedEngine, is_zero: Mapping[nn.Parameter, bool]) -> None:
    """Give parameters that were frozen in the last pass their accumulated gradients, or zeros where there are none.

    ZeRO-3 gives them zeros like their shards. That drops what earlier passes have accumulated, and an offloaded shard
    is on another device than the gradients, or on NVMe has another size.
    """
    wrapper = anatomy.wrapper_of(engine)
    for index, gradients in wrapper["averaged_gradients"].items() if _ACCUMULATED in wrapper else ():
        for place, param in enumerate(wrapper["fp16_groups"][index] if gradients else ()):
            if param in is_zero:
                accumulated = wrapper[_ACCUMULATED][partitions.number_of(param)]
                gradients[place] = accumulated.zero_() if is_zero[param] else accumulated


@functools.cache
def role_of(name: str) -> Role:
    return next((role for pattern, role in _PATTERNS if re.search(pattern, name)), "other")


def owned_attributes(parts: Mapping[str, Any]) -> list[tuple[Role, str, Any]]:
    """Return the role, path and value of what the parts own. Several lead to one tensor, so the telling come first."""
    found = [
        (role_of(name), f"{path}.{name}", value)
        for path, part in parts.items()
        for name, value in vars(part).items()
        if name not in anatomy.BORROWED
    ]
    return sorted(found, key=lambda entry: ROLES.index(entry[0]))


def masters(engine: DeepSpeedEngine) -> Iterator[tuple[torch.Tensor, list[nn.Parameter]]]:
    """Yield each tensor of master weights, with the parameters whose group it belongs to."""
    wrapper = anatomy.wrapper_of(engine)
    tensors: list[Any] = next((wrapper[name] for name in MASTER_NAMES if wrapper.get(name)), [])
    for master, params in zip(tensors, anatomy.trained_groups(engine), strict=False):
        if isinstance(master, list):
            yield from ((copy, [param]) for copy, param in zip(master, params, strict=False) if copy is not None)
        elif master is not None:
            yield master, params


def optimizer_state(engine: DeepSpeedEngine) -> Iterator[tuple[torch.Tensor, str, torch.Tensor]]:
    """Yield each tensor of optimizer state, after the tensor that it is the state of and its name."""
    for part in anatomy.parts_of(engine).values():
        if isinstance(part, torch.optim.Optimizer):
            for key, entry in (vars(part).get("state") or {}).items():
                if isinstance(entry, dict):
                    yield from ((key, str(name), value) for name, value in entry.items() if torch.is_tensor(value))


def torch_optimizers(engine: DeepSpeedEngine) -> list[torch.optim.Optimizer]:
    parts = anatomy.parts_of(engine).values()
    return [part for part in parts if isinstance(part, torch.optim.Optimizer) and "state" in vars(part)]


def stepped_tensors(engine: DeepSpeedEngine) -> Iterator[tuple[torch.optim.Optimizer, dict[str, Any], torch.Tensor]]:
    """Yield each tensor that an update hands to an optimizer, after that optimizer and its group."""
    wrapper = anatomy.wrapper_of(engine)
    if not has_zero3_layout(wrapper):
        for each in torch_optimizers(engine):
            yield from ((each, group, tensor) for group in each.param_groups for tensor in group["params"])
        return
    for index, flat in enumerate(wrapper[_ZERO3]):
        is_beside = wrapper["offload_optimizer"] and wrapper["subgroup_to_device"][index] != "cpu"
        optimizer = wrapper["backup_optimizer" if is_beside else "optimizer"]
        yield optimizer, optimizer.param_groups[wrapper["sub_group_to_group_id"][index]], flat


def is_accumulating(engine: DeepSpeedEngine) -> bool:
    """Return whether the engine is between two micro-batches of one step."""
    if not anatomy.trains(engine) or hasattr(type(engine), "train_batch"):
        return False
    boundary = vars(engine).get("_is_gradient_accumulation_boundary")  # Set by those who count for themselves.
    return bool(engine.micro_steps % engine.gradient_accumulation_steps()) if boundary is None else not boundary


def has_hidden_state(engine: DeepSpeedEngine) -> bool:
    """Return whether the optimizer is known to keep state that `reset_state` cannot reach."""
    kinds = map(type, (*torch_optimizers(engine), vars(engine).get("optimizer")))
    return any(word in kind.__module__ for kind in kinds for word in ("muon", "onebit"))


def unknown_kinds(engine: DeepSpeedEngine) -> list[str]:
    """Return the optimizers that may keep state somewhere else."""
    kinds = {type(each) for each in torch_optimizers(engine)}
    return sorted(kind.__name__ for kind in kinds if not kind.__module__.startswith(_KNOWN_PACKAGES))


def drop_gradients(engine: DeepSpeedEngine) -> None:
    """Forget the gradients since the last step. Buffers are zeroed and not removed, since a step may come next."""
    if not anatomy.trains(engine):
        return
    wrapper = anatomy.wrapper_of(engine)
    for param in anatomy.parameters_stepped(engine):
        param.grad = None
    if wrapper:  # The bf16 optimizer of older releases has only the second.
        (getattr(engine.optimizer, "zero_grad", None) or engine.optimizer.clear_hp_grads)()
    offloaded = [master.grad for master, _ in masters(engine)]
    for gradient in set(_tensors_in([offloaded, *map(wrapper.get, _GRADIENTS)])):
        gradient.detach().zero_()
    norms = wrapper.get("norm_for_param_grads", {})
    norms.update({key: 0.0 for key, norm in norms.items() if not torch.is_tensor(norm)})
    if "local_overflow" in wrapper:
        wrapper["local_overflow"] = False


def _tensors_in(held: Any) -> Iterator[torch.Tensor]:
    if isinstance(held, torch.Tensor):
        yield held
    elif isinstance(held, dict | list | tuple):
        for each in held.values() if isinstance(held, dict) else held:
            yield from _tensors_in(each)


def reset_state(engine: DeepSpeedEngine) -> None:
    """Make the optimizer and the loss scale as new.

    The learning rate and its scheduler stay as they are. The master weights must be the new ones already.
    """
    wrapper = anatomy.wrapper_of(engine)
    for optimizer in torch_optimizers(engine):
        _forget(optimizer)
    if wrapper.get("swap_optimizer"):
        wrapper["optimizer_swapper"].purge_state()
    if "_hp_optimizer_states_linked" in wrapper:  # Each parameter has views of the state, for `safe_get_*`.
        wrapper["_hp_optimizer_states_linked"] = False
        for mapping in filter(None, (vars(param).get("_hp_mapping") for param in anatomy.trained_parameters(engine))):
            mapping.optim_fragment = None
    progress.reset_loss_scale(engine)
    if isinstance(vars(engine).get("optimizer"), FP16_UnfusedOptimizer):
        engine.optimizer.initialize_optimizer_states()  # Its constructor takes this step without gradients.


def _forget(optimizer: torch.optim.Optimizer) -> None:
    for group in optimizer.param_groups:
        group.pop("step", None)  # FusedAdam's.
    if isinstance(optimizer, torch.optim.Adagrad):
        starts = {p: group["initial_accumulator_value"] for group in optimizer.param_groups for p in group["params"]}
        for param, state in optimizer.state.items():
            state["step"].zero_()
            state["sum"].fill_(starts.get(param, optimizer.defaults["initial_accumulator_value"]))
    else:
        optimizer.state.clear()
