"""What an engine's optimizer has learnt apart from the master weights, and making it forget that."""

from typing import Any

import torch
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer

from . import anatomy, features

# Their state is all in `state`, and is made in the first step. Adagrad is the exception.
_KNOWN_PACKAGES = ("torch.optim.", "deepspeed.ops.", "bitsandbytes.", "transformers.", "apex.")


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
