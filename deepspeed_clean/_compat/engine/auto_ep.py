"""AutoEP, which replaces a model's MoE blocks with layers that have only this rank's experts."""

import importlib
from typing import Any

from torch import nn

CONFIGURE = "_configure_expert_parallel"
FIND_BLOCKS = "ep_parser"


def block_finder() -> type:
    return importlib.import_module("deepspeed.module_inject.auto_ep").AutoEP  # type: ignore[no-any-return]


def layers_in(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if getattr(type(module), "_is_autoep_layer", False)]


def size_for(engine: Any) -> int | None:
    """Among how many ranks the engine's configuration divides the experts. None if AutoEP is off."""
    config = engine._config.expert_parallel_config
    return int(config.autoep_size) if config is not None and config.enabled else None


def adopt(engine: Any, layers: list[Any]) -> None:
    """Do what the engine does only for layers that it has just made."""
    stagings = (vars(layer).get("dw_staging") for layer in layers)
    vars(engine).get("_autoep_dw_stagings", []).extend(each for each in stagings if each is not None)
