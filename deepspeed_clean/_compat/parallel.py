"""Pipeline, tensor and expert parallelism, under which ranks hold different weights."""

from collections.abc import Iterable
from typing import Any

from deepspeed.moe.layer import MoE
from deepspeed.runtime.pipe.module import PipelineModule
from torch import nn


def splits(model: nn.Module, engines: Iterable[Any]) -> list[str]:
    """The kinds of parallelism that leave this rank with only a part of the model."""
    found = {}
    for module in model.modules():
        if isinstance(module, PipelineModule) and module.num_stages > 1:
            found["pipeline"] = True
        elif isinstance(module, MoE) and module.ep_size > 1:
            found["expert"] = True
    if "pipeline" not in found and any(vars(engine).get("mp_world_size", 1) > 1 for engine in engines):
        found["tensor"] = True
    return list(found)
