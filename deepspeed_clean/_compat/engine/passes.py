"""What a forward pass, a backward pass and the start of an update change in an engine, and how to take that back."""

import inspect
from typing import Any

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.runtime.activation_checkpointing import checkpointing
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from .. import pytorch
from . import anatomy, optimizers

ZERO_OPTIMIZERS = (DeepSpeedZeroOptimizer, DeepSpeedZeroOptimizer_Stage3)
# At the end of `coalesce_grad_reduction()` they reduce the gradients, also after an exception.
FLUSHES = [name for name in vars(DeepSpeedEngine) if name.startswith("_flush_coalesced_reduction")]

_PLAIN = (type(None), bool, int, float)
_HELD = ("_global_grad_norm", "losses", "_last_lr")
_COUNTING_PARTS = (
    *("_backward_hook_state", "loss_scaler", "loss_scale_config", "tput_timer", "lr_scheduler"),
    *("progressive_layer_drop", "torch_autocast_gradscaler", "torch_autocast_z0_gradscaler"),
)
# These wrappers change no weight, and no state, before they call their optimizer's `step`.
_WRAPPERS = (
    *("DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3", "BF16_Optimizer"),
    *("FP16_Optimizer", "FP16_UnfusedOptimizer"),
)

_EMPTIED = (
    *("extra_large_param_to_reduce", "norm_for_param_grads", "_deferred_grad_scale", "_pending_offload_events"),
    *("_offload_accumulated_param_ids", "_offload_partition_only_param_ids", "_offload_unpublished_param_ids"),
    *("_host_owned_compact_partitions", "_offload_grad_written_ids"),
)
_AT_REST = {
    # The engine's.
    "_running_engine_step": False,
    "_manual_backward_expected": False,
    # The optimizer's.
    "grads_in_partition": None,
    "grads_in_partition_offset": 0,
    "ready_for_gradients": False,
    # Its hooks'.
    "remaining_grad_acc_hooks": 0,
    "backward_active_depth": 0,
}


def can_be_abandoned(engine: DeepSpeedEngine) -> bool:
    """Return whether this release keeps its gradient buckets in a form that `abandon` knows."""
    wrapper = anatomy.wrapper_of(engine)
    return "ipg_buckets" in wrapper or "params_already_reduced" not in wrapper


def has_gradients(engine: DeepSpeedEngine) -> bool:
    """Return whether a backward pass has run since the last update."""
    wrapper = anatomy.wrapper_of(engine)
    if optimizers.has_zero3_layout(wrapper):
        is_reduced = getattr(engine.optimizer, "_epilogue_ran_this_backward", False)
        return bool(is_reduced or wrapper.get("_offload_boundary_param_ids") or wrapper["micro_step_id"] > 0)
    if wrapper.get("micro_step_id", -1) >= 0 or any(map(any, wrapper.get("fp32_groups_has_gradients", ()))):
        return True
    return any(param.grad is not None for param in anatomy.parameters_stepped(engine))


def abandon(engine: DeepSpeedEngine) -> None:
    """Leave the gradient machinery as an update does, from wherever a pass has stopped. It starts no collective."""
    wrapper = anatomy.wrapper_of(engine)
    is_zero3 = optimizers.has_zero3_layout(wrapper)
    for bucket in wrapper.get("ipg_buckets", {}).values():
        if is_zero3:  # Its buffer lasts.
            bucket.clear_params()
        else:
            bucket.clear()
            bucket.buffer.clear()
            vars(bucket).get("reuse_events", {}).clear()
    reduced = wrapper.get("params_already_reduced", [])
    for key in reduced if isinstance(reduced, dict) else range(len(reduced)):
        reduced[key] = False
    for held in (*map(wrapper.get, _EMPTIED), *(wrapper.get("previous_reduced_grads") or {}).values()):
        if held:
            held.clear()
    for name in ("averaged_gradients", "all_grad_tensors"):
        wrapper.get(name, {}).update(dict.fromkeys(wrapper.get(name, ())))
    if "micro_step_id" in wrapper:
        wrapper["micro_step_id"] = 0 if is_zero3 else -1
    optimizers.drop_gradients(engine)

    if (hooks := wrapper.get("_backward_hook_state")) is not None:
        hooks.reset_for_new_step()
    for state in (vars(engine), wrapper, getattr(hooks, "__dict__", {})):
        state.update({name: value for name, value in _AT_REST.items() if name in state})
    for timer in getattr(engine.timers, "timers", {}).values():
        timer.started_ = False
    for param in anatomy.parameters_stepped(engine):
        if "ds_grad_is_ready" in vars(param):
            vars(param)["ds_grad_is_ready"] = True


class Counters:
    """An engine's numbers and flags at one moment: its steps, its loss scale and its learning rates."""

    def __init__(self, engine: DeepSpeedEngine) -> None:
        states = [vars(engine), anatomy.wrapper_of(engine)]
        parts = [part for state in states for part in map(state.get, _COUNTING_PARTS) if hasattr(part, "__dict__")]
        groups = [group for each in optimizers.torch_optimizers(engine) for group in each.param_groups]
        self._saved = [
            (state, {name: value for name, value in state.items() if type(value) in _PLAIN or name in _HELD})
            for state in (*states, *map(vars, parts), *groups)
        ]
        self._scalers = [part for part in parts if isinstance(part, torch.amp.GradScaler)]
        for scaler in self._scalers:
            tensors = {name: value.clone() for name, value in vars(scaler).items() if torch.is_tensor(value)}
            self._saved.append((vars(scaler), tensors))
        tracker = checkpointing.get_cuda_rng_tracker()
        self._saved.append((vars(tracker), {"states_": dict(tracker.states_)}))

    def restore(self) -> None:
        for state, values in self._saved:
            state.update(values)
        for scaler in self._scalers:
            scaler._per_optimizer_states.clear()


class OptimizerLayout:
    """The groups of an engine's optimizers. DeepSpeed rearranges them for the length of an update."""

    def __init__(self, engine: DeepSpeedEngine) -> None:
        self._groups = [(each, each.param_groups) for each in optimizers.torch_optimizers(engine)]
        self._params = [(group, group["params"]) for _, groups in self._groups for group in groups]
        self._gradients = [(master, master.grad) for master, _ in optimizers.masters(engine)]
        self._started = {key for each, _ in self._groups for key, state in each.state.items() if state}

    def restore(self) -> None:
        for optimizer, groups in self._groups:
            optimizer.param_groups = groups
        for group, params in self._params:
            group["params"] = params
        for master, gradient in self._gradients:
            master.grad = gradient

    def drop_new_state(self) -> None:
        for optimizer, _ in self._groups:
            for key in set(optimizer.state).difference(self._started):
                del optimizer.state[key]


def optimizers_that_begin_the_update(engine: DeepSpeedEngine) -> list[torch.optim.Optimizer]:
    """Return the optimizers before whose `step` nothing lasting has changed. None is known if the list is empty."""
    found = optimizers.torch_optimizers(engine)
    is_known = type(engine.optimizer).__name__ in _WRAPPERS or engine.optimizer in found
    is_legacy = anatomy.wrapper_of(engine).get("fused_adam_legacy") or anatomy.wrapper_of(engine).get(
        "fused_lamb_legacy"
    )
    return found if is_known and not is_legacy and all(map(pytorch.takes_step_hooks, found)) else []


def allocate_state(engine: DeepSpeedEngine) -> None:
    """Give Adam the state that it would make in the middle of its first update."""
    has_masters = bool(anatomy.wrapper_of(engine))
    for optimizer, group, tensor in optimizers.stepped_tensors(engine):
        if not optimizer.state.get(tensor) and (has_masters or tensor.grad is not None) and is_adam(optimizer):
            optimizer.state[tensor] = first_state(optimizer, group, tensor)


def is_adam(optimizer: object) -> bool:
    return any(
        _steps_as(optimizer, kind) for kind in (torch.optim.Adam, torch.optim.AdamW, FusedAdam, DeepSpeedCPUAdam)
    )


def first_state(optimizer: Any, group: dict[str, Any], tensor: torch.Tensor) -> dict[str, Any]:
    """Return the state that an Adam would make for a tensor that has none. For other optimizers it is empty."""
    if not is_adam(optimizer):
        return {}
    if isinstance(optimizer, FusedAdam | DeepSpeedCPUAdam):
        dtype = torch.float32 if getattr(optimizer, "fp32_optimizer_states", False) else tensor.dtype
        moments = {name: torch.zeros_like(tensor.data, dtype=dtype) for name in ("exp_avg", "exp_avg_sq")}
        return {"step": group.get("step", 0), **moments}
    kind = torch.optim.AdamW if isinstance(optimizer, torch.optim.AdamW) else torch.optim.Adam
    _, _, *names = inspect.signature(kind._init_group).parameters  # Lists to fill, and in older releases an option.
    gradient = tensor.grad
    try:
        tensor.grad = tensor.new_zeros(()).expand_as(tensor)
        optimizer._init_group({**group, "params": [tensor]}, *(group.get(name, []) for name in names))
        return dict(optimizer.state[tensor])
    finally:
        tensor.grad = gradient
        optimizer.state.pop(tensor, None)


def _steps_as(optimizer: object, kind: Any) -> bool:
    return inspect.unwrap(type(optimizer).step) is inspect.unwrap(kind.step)  # type: ignore[attr-defined]
