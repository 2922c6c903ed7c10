"""The anatomy of an engine: its parts, its hooks and the parameters that it trains.

Attributes are read from `vars()`, because an engine passes unknown names on to its model.
"""

from typing import Any

import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from torch import nn
from torch.utils.hooks import RemovableHandle

from . import pytorch

_PART_NAMES = (
    "optimizer",
    "basic_optimizer",
    "backup_optimizer",
    "parameter_offload",
    "param_coordinator",
)
_HANDLE_LISTS = ("_grad_acc_hooks", "_leaf_module_hooks", "forward_hooks", "backward_hooks")
_TRAINED_GROUPS = ("bit16_groups", "bf16_groups", "fp16_groups")

# What an engine refers to and does not own.
BORROWED = frozenset({"training_data", "training_dataloader", "collate_fn", "mpu", "config", "_config", "monitor"})


def model_of(engine: Any) -> nn.Module | None:
    state = vars(engine)
    model = state.get("module", state.get("_modules", {}).get("module"))
    return model if isinstance(model, nn.Module) else None


def stage_of(engine: Any) -> int:
    return int(getattr(vars(engine).get("_config"), "zero_optimization_stage", 0))


def is_zero3_config(config: Any) -> bool:
    return getattr(config, "zero_optimization_stage", 0) == 3


def training_dtype(config: Any) -> torch.dtype | None:
    """The 16-bit type that a configuration asks for, if any."""
    for dtype, name in ((torch.float16, "fp16"), (torch.bfloat16, "bf16"), (torch.bfloat16, "bfloat16")):
        if config._param_dict.get(name, {}).get("enabled"):
            return dtype
    return None


def parts_of(engine: Any) -> dict[str, Any]:
    """The engine and the objects that hold its state, by the path that leads to each."""
    parts = {"engine": engine}
    queue = [("engine", engine)]
    for path, holder in queue:
        for name in _PART_NAMES:
            part = vars(holder).get(name)
            if hasattr(part, "__dict__") and all(part is not known for known in parts.values()):
                parts[f"{path}.{name}"] = part
                queue.append((f"{path}.{name}", part))
    return parts


def offload_of(engine: Any) -> Any:
    """The object that runs ZeRO-3's hooks, or None."""
    return next((part for part in parts_of(engine).values() if isinstance(part, DeepSpeedZeRoOffload)), None)


def hook_handles(part: Any) -> list[RemovableHandle]:
    state = vars(part)
    listed = [handle for name in _HANDLE_LISTS for handle in state.get(name, ())]
    return [handle for handle in (*state.values(), *listed) if type(handle) is RemovableHandle]


def wrapper_of(engine: Any) -> dict[str, Any]:
    """The attributes of DeepSpeed's optimizer wrapper; empty if there is none."""
    state: dict[str, Any] = getattr(vars(engine).get("optimizer"), "__dict__", {})
    return state if any(name in state for name in _TRAINED_GROUPS) else {}


def trained_parameters(engine: Any) -> list[nn.Parameter]:
    """The parameters that DeepSpeed's optimizer wrapper took over. Some may lie outside the model."""
    wrapper = wrapper_of(engine)
    return [param for name in _TRAINED_GROUPS for group in wrapper.get(name, ()) for param in group]


def parameters_of(engine: Any) -> list[nn.Parameter]:
    """Every parameter that the engine may have changed, also one that has since been taken out of the model."""
    model = model_of(engine)
    current = () if model is None else model.parameters()
    return list(dict.fromkeys([*current, *trained_parameters(engine), *vars(engine).get("param_names", ())]))


def optimizer_state(engine: Any) -> list[torch.Tensor]:
    optimizers = [part for part in parts_of(engine).values() if isinstance(part, torch.optim.Optimizer)]
    entries = [entry for optimizer in optimizers for entry in vars(optimizer).get("state", {}).values()]
    return [
        value for entry in entries if isinstance(entry, dict) for value in entry.values() if torch.is_tensor(value)
    ]


def is_running(engine: Any) -> bool:
    """Whether the engine is still in use: built, and not destroyed in either way."""
    if vars(engine).get("_destroyed") or model_of(engine) is None:
        return False
    # Older releases do not record a plain destroy(), but it shows in their hooks.
    gradient_hooks = wrapper_of(engine).get("_grad_acc_hooks")
    return not gradient_hooks or pytorch.is_registered(gradient_hooks[0])


def mark_destroyed(engine: Any) -> None:
    """Besides recording the fact, this keeps `__del__` from calling `destroy()` again."""
    vars(engine)["_destroyed"] = True


def stand_in(engine: Any) -> Any:
    """A copy of the engine without its optimizer, on which `stock_destroy` can run after the engine is emptied.

    The optimizer's own `destroy` is avoided: it frees pinned memory that others may still view, and it clears the
    `_hp_mapping` of a newer engine on the same model.
    """
    copy = object.__new__(type(engine))
    vars(copy).update(vars(engine), optimizer=None, _destroyed=True, _is_stand_in=True)
    return copy


def is_stand_in(engine: Any) -> bool:
    return "_is_stand_in" in vars(engine)


def stock_destroy(copy: Any) -> None:
    """Let DeepSpeed release what it knows about: checkpoint writers, DeepCompile, its hold on the collector."""
    DeepSpeedEngine.destroy(copy)
