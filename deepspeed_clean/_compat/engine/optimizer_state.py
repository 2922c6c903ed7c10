"""What an engine's optimizer has learnt apart from the master weights, and making it forget that."""

from collections.abc import Iterator
from typing import Any

import torch
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer

from . import anatomy, features, roles

# Their state is all in `state`, and is made in the first step. Adagrad is the exception.
_KNOWN_PACKAGES = ("torch.optim.", "deepspeed.ops.", "bitsandbytes.", "transformers.", "apex.")
_GRADIENTS = (
    *("averaged_gradients", "all_grad_tensors", "accumulated_grads_in_cpu", "grad_partitions_flat_buffer"),
    *("norm_for_param_grads", "inf_or_nan_tracker"),
)


def _optimizers(engine: Any) -> list[Any]:
    parts = anatomy.parts_of(engine).values()
    return [part for part in parts if isinstance(part, torch.optim.Optimizer) and "state" in vars(part)]


def obstacle_to_reset(engine: Any) -> str | None:
    if not anatomy.trains(engine):
        return None
    boundary = vars(engine).get("_is_gradient_accumulation_boundary")  # Set by those who count for themselves.
    is_midway = engine.micro_steps % engine.gradient_accumulation_steps() if boundary is None else not boundary
    if is_midway and not hasattr(type(engine), "train_batch"):
        return "gradients are being accumulated; finish the step first"
    if anatomy.wrapper_of(engine).get("offloaded_states"):
        return "its state is offloaded; call reload_states() first"
    for each in (*_optimizers(engine), engine.optimizer):
        if any(word in type(each).__module__ for word in ("muon", "onebit", "reflow")) or features.workers_of(engine):
            return f"{type(each).__name__} keeps state that cannot be reached; start a new engine"
    return None


def unknown_kinds(engine: Any) -> list[str]:
    """The optimizers that may keep state somewhere else."""
    kinds = {type(each) for each in _optimizers(engine)}
    return sorted(kind.__name__ for kind in kinds if not kind.__module__.startswith(_KNOWN_PACKAGES))


def drop_gradients(engine: Any) -> None:
    """Forget the gradients since the last step. Buffers are zeroed and not removed, since a step may come next."""
    if not anatomy.trains(engine):
        return
    wrapper = anatomy.wrapper_of(engine)
    for param in anatomy.parameters_stepped(engine):
        param.grad = None
    if wrapper:
        engine.optimizer.zero_grad()
    offloaded = [master.grad for master, _ in roles.masters(engine)]
    for gradient in _tensors_in([offloaded, *map(wrapper.get, _GRADIENTS)]):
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


def reset(engine: Any) -> None:
    """The learning rate and its scheduler stay as they are. The master weights must be the new ones already."""
    wrapper = anatomy.wrapper_of(engine)
    for optimizer in _optimizers(engine):
        _forget(optimizer)
    if wrapper.get("swap_optimizer"):
        wrapper["optimizer_swapper"].purge_state()
    if "_hp_optimizer_states_linked" in wrapper:  # Each parameter has views of the state, for `safe_get_*`.
        wrapper["_hp_optimizer_states_linked"] = False
        for mapping in filter(None, (vars(param).get("_hp_mapping") for param in anatomy.trained_parameters(engine))):
            mapping.optim_fragment = None
    if wrapper:
        _reset_loss_scale(engine, wrapper)
    if isinstance(vars(engine).get("optimizer"), FP16_UnfusedOptimizer):
        engine.optimizer.initialize_optimizer_states()  # Its constructor takes this step without gradients.


def _forget(optimizer: Any) -> None:
    for group in optimizer.param_groups:
        group.pop("step", None)  # FusedAdam's.
    if isinstance(optimizer, torch.optim.Adagrad):
        starts = {p: group["initial_accumulator_value"] for group in optimizer.param_groups for p in group["params"]}
        for param, state in optimizer.state.items():
            state["step"].zero_()
            state["sum"].fill_(starts.get(param, optimizer.defaults["initial_accumulator_value"]))
    else:
        optimizer.state.clear()


def _reset_loss_scale(engine: Any, wrapper: dict[str, Any]) -> None:
    if (scaler := wrapper.get("torch_autocast_gradscaler")) is not None:
        scaler._scale = scaler._growth_tracker = None
    if not (engine.fp16_enabled() and engine.dynamic_loss_scale()):
        return
    for holder in (engine.optimizer, wrapper.get("loss_scaler"), wrapper.get("loss_scale_config")):
        if "cur_iter" in (state := getattr(holder, "__dict__", {})):
            state.update(cur_scale=engine.initial_dynamic_scale(), cur_iter=0, last_overflow_iter=-1)
            if "cur_hysteresis" in state:
                state["cur_hysteresis"] = state["delayed_shift"]
