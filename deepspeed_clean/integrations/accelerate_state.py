"""The DeepSpeed settings that accelerate and transformers keep for the whole process.

Left alone they make the next `from_pretrained` shard its model, the next plain Trainer run DeepSpeed, and the next
Accelerator refuse a configuration of its own.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import psutil

if TYPE_CHECKING:
    from accelerate.state import AcceleratorState
    from accelerate.utils import DeepSpeedPlugin

_SWITCH = "ACCELERATE_USE_DEEPSPEED"
_SETTINGS_PREFIX = "ACCELERATE_DEEPSPEED_"


def shared() -> dict[str, Any]:
    """Return the attributes that every `AcceleratorState` has in common."""
    module = sys.modules.get("accelerate.state")
    return {} if module is None else module.AcceleratorState._shared_state


def plugins_in(state: dict[str, object]) -> list[DeepSpeedPlugin]:
    plugins = state.get("deepspeed_plugins")
    return list(plugins.values()) if isinstance(plugins, dict) else [] if plugins is None else [plugins]


def is_current(config: object) -> bool:
    """Return whether an engine's configuration is that of a plugin in the shared state."""
    return any(config is plugin.deepspeed_config for plugin in plugins_in(shared()))


def private_copy(state: AcceleratorState, plugin: DeepSpeedPlugin | None = None) -> AcceleratorState:
    """Return a state that no reset of the shared one reaches. With a plugin, it is for that plugin."""
    from accelerate import DistributedType, PartialState
    from accelerate.utils import TorchDynamoPlugin

    copy = object.__new__(type(state))
    vars(copy).update(vars(state))
    if not vars(copy):  # Making `TrainingArguments` empties the shared state, whoever uses it.
        vars(copy).update(vars(PartialState()), deepspeed_plugins=None, parallelism_config=None, device_mesh=None)
        vars(copy).update(_mixed_precision="no", dynamo_plugin=TorchDynamoPlugin())
    if plugin is not None and all(plugin is not each for each in plugins_in(vars(copy))):
        vars(copy).update(deepspeed_plugins=plugin, distributed_type=DistributedType.DEEPSPEED)
    return copy


def publish(state: AcceleratorState) -> None:
    """Put a private state to work. Accelerate's optimizer and scheduler wrappers read the shared one."""
    from accelerate import PartialState

    if state.deepspeed_plugin is None:
        return
    if not shared():
        shared().update(vars(state))
        PartialState().distributed_type = state.distributed_type
    state.deepspeed_plugin.select(_from_accelerator_state=True)


def stop_sharding_new_models(plugins: list[DeepSpeedPlugin]) -> None:
    """Take these plugins' configuration from transformers. Another one, made since, stays."""
    bridge = sys.modules.get("transformers.integrations.deepspeed")
    if bridge is not None and bridge._hf_deepspeed_config_weak_ref is not None:
        current = bridge._hf_deepspeed_config_weak_ref()
        if any(current is vars(plugin).get(name) for plugin in plugins for name in ("hf_ds_config", "dschf")):
            bridge.unset_hf_deepspeed_config()


@contextmanager
def keeping_load_settings() -> Iterator[None]:
    """Keep a configuration that is made in this block from changing whether `from_pretrained` shards."""
    bridge = vars(sys.modules["transformers.integrations.deepspeed"])
    before = bridge["_hf_deepspeed_config_weak_ref"]
    try:
        yield
    finally:
        bridge["_hf_deepspeed_config_weak_ref"] = before


def reset() -> None:
    """Leave the ranks and the device known, since accelerate's loggers need them, and all else to be set anew."""
    if plugins_in(shared()):
        from accelerate import PartialState

        shared().clear()
        if PartialState._shared_state:
            ranks = PartialState()
            _, ranks.distributed_type = ranks._prepare_backend(ranks._cpu, False, ranks.backend)
    if not _is_configured_by_environment():
        os.environ.pop(_SWITCH, None)


def _is_configured_by_environment() -> bool:
    """Return whether `accelerate launch` or the user set the switch, to give every run DeepSpeed.

    Accelerate sets it too.
    """
    at_start = psutil.Process().environ()
    return at_start.get(_SWITCH, "").lower() == "true" or any(name.startswith(_SETTINGS_PREFIX) for name in os.environ)
