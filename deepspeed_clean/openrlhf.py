"""The one call for OpenRLHF. Ray makes it in every worker before that has its GPU, so this imports nothing heavy."""

import functools
import importlib
from types import ModuleType

import wrapt

_ACTOR = "openrlhf.trainer.ray.ppo_actor"
_WITH_OFFLOAD = ("openrlhf.utils.deepspeed.deepspeed_utils", _ACTOR, "openrlhf.trainer.ray.ppo_critic")


@functools.cache
def install() -> None:
    """Have OpenRLHF's actors and critics in this process sleep, and stream their weights to vLLM, by this package.

    It can come before or after OpenRLHF is imported. Name it as Ray's `worker_process_setup_hook`.
    """
    for name in _WITH_OFFLOAD:
        wrapt.register_post_import_hook(functools.partial(_call, "replace_offload"), name)
    wrapt.register_post_import_hook(functools.partial(_call, "replace_gather"), _ACTOR)


def _call(name: str, module: ModuleType) -> None:
    getattr(importlib.import_module(f"{__package__}.callbacks.openrlhf"), name)(module)
