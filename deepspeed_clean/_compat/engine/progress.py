"""How far an engine has come, in a form that an engine of another stage can take: its counters and its loss scale."""

from typing import Any

from deepspeed.runtime.engine import DeepSpeedEngine

from . import anatomy

_COUNTERS = ("global_steps", "global_samples", "skipped_steps", "micro_steps", "gas_boundary_ctr")
_OF_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class Progress:
    def __init__(self, engine: DeepSpeedEngine) -> None:
        self._counters = {name: vars(engine)[name] for name in _COUNTERS if name in vars(engine)}
        self._accumulation = engine.gradient_accumulation_steps()
        self._loss_scale = {name: value for name, value in _loss_scale(engine).items() if name in _OF_LOSS_SCALE}
        self._scaler = scaler.state_dict() if (scaler := _gradient_scaler(engine)) else None

    def give_to(self, engine: DeepSpeedEngine) -> None:
        vars(engine).update(self._counters)
        if engine.gradient_accumulation_steps() != self._accumulation:  # It tells where a step ends.
            engine.micro_steps = engine.global_steps * engine.gradient_accumulation_steps()
        state = _loss_scale(engine)
        state.update({name: value for name, value in self._loss_scale.items() if name in state})
        if self._scaler and (scaler := _gradient_scaler(engine)):
            scaler.load_state_dict(self._scaler)


def reset_loss_scale(engine: DeepSpeedEngine) -> None:
    if scaler := _gradient_scaler(engine):
        scaler._scale = scaler._growth_tracker = None
    if state := _loss_scale(engine):
        state.update(cur_scale=engine.initial_dynamic_scale(), cur_iter=0, last_overflow_iter=-1)
        if "cur_hysteresis" in state:
            state["cur_hysteresis"] = state["delayed_shift"]


def _loss_scale(engine: DeepSpeedEngine) -> dict[str, Any]:
    """Return the attributes of whichever object keeps a dynamic loss scale."""
    if not ((wrapper := anatomy.wrapper_of(engine)) and engine.fp16_enabled() and engine.dynamic_loss_scale()):
        return {}
    holders = (getattr(wrapper.get(name), "__dict__", {}) for name in ("loss_scaler", "loss_scale_config"))
    return next((state for state in (*holders, wrapper) if "cur_iter" in state), {})


def _gradient_scaler(engine: DeepSpeedEngine) -> Any:
    return vars(engine).get("torch_autocast_z0_gradscaler") or anatomy.wrapper_of(engine).get(
        "torch_autocast_gradscaler"
    )


def link_state(engine: DeepSpeedEngine) -> None:
    """Give the parameters their views of the optimizer's state, for `safe_get_*`. DeepSpeed does so after a step."""
    wrapper = anatomy.wrapper_of(engine)
    if "_hp_optimizer_states_linked" in wrapper:
        wrapper["_hp_optimizer_states_linked"] = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
        wrapper["_hp_optimizer_states_linked"] = False  # Some tensors may get their state only in the next step.
