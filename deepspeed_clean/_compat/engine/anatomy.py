"""The anatomy of an engine: its parts, its hooks and the parameters that it trains.

Attributes are read from `vars()`, because an engine passes unknown names on to its model.
"""

import os
from collections.abc import Iterable
from concurrent.futures import Executor
from typing import Any

import torch
from deepspeed.inference.engine import InferenceEngine
from deepspeed.model_implementations.transformers.ds_transformer import DeepSpeedTransformerInference
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from torch import nn
from torch.utils.hooks import RemovableHandle

from .. import pytorch

WrapperAttributes = dict[str, Any]  # Of DeepSpeed's optimizer wrapper.

ENGINE_CLASSES: tuple[type, ...] = (DeepSpeedEngine, InferenceEngine)

_PART_NAMES = (
    "optimizer",
    "basic_optimizer",
    "backup_optimizer",
    "parameter_offload",
    "param_coordinator",
    "selective_optimizer",
)
_HANDLE_LISTS = ("_grad_acc_hooks", "_leaf_module_hooks", "forward_hooks", "backward_hooks")
_TRAINED_GROUPS = ("bit16_groups", "bf16_groups", "fp16_groups")

# What an engine refers to and does not own.
BORROWED = frozenset({"training_data", "training_dataloader", "collate_fn", "mpu", "config", "_config", "monitor"})


def is_engine(thing: object) -> bool:
    return issubclass(type(thing), ENGINE_CLASSES)  # `isinstance` asks a proxy for its class, and a dead one raises.


def model_of(engine: DeepSpeedEngine) -> nn.Module | None:
    state = vars(engine)
    model = state.get("module", state.get("_modules", {}).get("module"))
    return model if isinstance(model, nn.Module) else None


def config_of(engine: DeepSpeedEngine) -> object:
    """Return the dictionary or path that `deepspeed.initialize` was given."""
    return vars(engine).get("config")


def stage_of(engine: DeepSpeedEngine) -> int:
    return stage_in(vars(engine).get("_config"))


def stage_in(config: DeepSpeedConfig) -> int:
    return int(getattr(config, "zero_optimization_stage", 0))


def uses_zenflow(config: DeepSpeedConfig) -> bool:
    return getattr(getattr(config, "zero_config", None), "zenflow", None) is not None


def training_dtype(config: DeepSpeedConfig) -> torch.dtype | None:
    """Return the 16-bit type that a configuration asks for, if any."""
    for dtype, name in ((torch.float16, "fp16"), (torch.bfloat16, "bf16"), (torch.bfloat16, "bfloat16")):
        if config._param_dict.get(name, {}).get("enabled"):
            return dtype
    return None


def parts_of(engine: DeepSpeedEngine) -> dict[str, Any]:
    """Return the engine and the objects that hold its state, by the path that leads to each."""
    parts = {"engine": engine}
    queue = [("engine", engine)]
    for path, holder in queue:
        named = {name: vars(holder).get(name) for name in _PART_NAMES}
        # Before 0.16 there is one coordinator for training and one for evaluation.
        named |= {
            f"param_coordinators[{key}]": each for key, each in vars(holder).get("param_coordinators", {}).items()
        }
        for name, part in named.items():
            if hasattr(part, "__dict__") and all(part is not known for known in parts.values()):
                parts[f"{path}.{name}"] = part
                queue.append((f"{path}.{name}", part))
    return parts


def offload_of(engine: DeepSpeedEngine) -> DeepSpeedZeRoOffload | None:
    """Return the object that runs ZeRO-3's hooks, or None."""
    return next((part for part in parts_of(engine).values() if isinstance(part, DeepSpeedZeRoOffload)), None)


def hook_handles(part: object) -> list[RemovableHandle]:
    state = vars(part)
    listed = [handle for name in _HANDLE_LISTS for handle in state.get(name) or ()]
    return [handle for handle in (*state.values(), *listed) if type(handle) is RemovableHandle]


def birth_order(engine: DeepSpeedEngine) -> int:
    """Return a number that sorts engines from old to new, alike on every rank: PyTorch numbers all hooks in turn."""
    return min((handle.id for part in parts_of(engine).values() for handle in hook_handles(part)), default=0)


def wrapper_of(engine: DeepSpeedEngine) -> WrapperAttributes:
    """Return the attributes of DeepSpeed's optimizer wrapper; empty if there is none."""
    state: WrapperAttributes = getattr(vars(engine).get("optimizer"), "__dict__", {})
    return state if any(name in state for name in _TRAINED_GROUPS) else {}


def trained_groups(engine: DeepSpeedEngine) -> list[list[nn.Parameter]]:
    return groups_in(wrapper_of(engine))


def groups_in(wrapper: WrapperAttributes) -> list[list[nn.Parameter]]:
    """Return an optimizer's groups of parameters.

    A user who frees memory by hand may have set any of an optimizer's attributes to None.
    """
    return [group or [] for name in _TRAINED_GROUPS for group in wrapper.get(name) or ()]


def trained_parameters(engine: DeepSpeedEngine) -> list[nn.Parameter]:
    """Return the parameters that DeepSpeed's optimizer wrapper took over. Some may lie outside the model."""
    return [param for group in trained_groups(engine) for param in group]


def emptied_parameters(engine: DeepSpeedEngine) -> list[nn.Parameter]:
    """Return the parameters that were emptied by hand, while ZeRO-1 or 2 still has their values in its flat buffer."""
    wrapper = wrapper_of(engine)
    groups = zip(
        wrapper.get("round_robin_bit16_groups") or (), wrapper.get("round_robin_bit16_meta") or (), strict=False
    )
    pairs = (pair for params, shapes in groups for pair in zip(params, shapes, strict=False))
    return [param for param, meta in pairs if not param.numel() and meta.numel() and "ds_tensor" not in vars(param)]


def trains(engine: DeepSpeedEngine) -> bool:
    """Return whether the engine was given an optimizer. One that was not gets a dummy from DeepSpeed."""
    return vars(engine).get("basic_optimizer") is not None


def parameters_stepped(engine: DeepSpeedEngine) -> list[nn.Parameter]:
    """Return the parameters that the engine updates, with or without a wrapper."""
    groups = getattr(vars(engine).get("optimizer"), "param_groups", ()) if trains(engine) else ()
    return trained_parameters(engine) or [param for group in groups for param in group["params"]]


def parameters_of(engine: DeepSpeedEngine) -> list[nn.Parameter]:
    """Return every parameter that the engine may have changed, also one that has since been taken out of the model."""
    model = model_of(engine)
    current = () if model is None else pytorch.parameters_of(pytorch.modules_of(model))
    found = [*current, *trained_parameters(engine), *(vars(engine).get("param_names") or ())]
    return list(dict(zip(map(id, found), found, strict=True)).values())  # A tensor's own hash is slow.


def has_stopped(engine: DeepSpeedEngine) -> bool:
    """Return whether the engine has had a plain `destroy()`, or has lost its parameters to a later ZeRO-3 engine."""
    wrapper = wrapper_of(engine)
    is_taken = stage_of(engine) < 3 and any("ds_tensor" in vars(group[0]) for group in groups_in(wrapper) if group)
    hooks = wrapper.get("_grad_acc_hooks")  # Older releases do not record a destroy(), but it removes these.
    return bool(vars(engine).get("_destroyed") or is_taken or (hooks and not pytorch.is_registered(hooks[0])))


def mark_destroyed(engine: DeepSpeedEngine) -> None:
    """Record that the engine has been destroyed, which keeps `__del__` from calling `destroy()` again."""
    vars(engine)["_destroyed"] = True


def stock_destroy(copy: DeepSpeedEngine, others: Iterable[DeepSpeedEngine], *, was_built: bool) -> None:
    """Let DeepSpeed release what it knows about: checkpoint writers, DeepCompile, its hold on the collector.

    The copy has no optimizer, so the optimizer's own `destroy` is avoided. That one frees pinned memory that
    others may still view, and clears the `_hp_mapping` of a newer engine on the same model.
    """
    if isinstance(copy, InferenceEngine):
        # All injected kernels share one workspace. Without any, `destroy` raises.
        workspace: Any = getattr(DeepSpeedTransformerInference, "workspace", None)
        if hasattr(workspace, "release_workspace") and not any(isinstance(o, InferenceEngine) for o in others):
            workspace.release_workspace()
    elif was_built:
        DeepSpeedEngine.destroy(copy)


def stop_threads(optimizer: object) -> None:
    """Stop Reflow's thread pools, and give the main thread its cores back."""
    state = getattr(optimizer, "__dict__", {})
    for pool in [value for value in state.values() if isinstance(value, Executor)]:
        pool.shutdown()
    if state.get("_main_thread_affinity") is not None:
        os.sched_setaffinity(*state["_main_thread_affinity"])
