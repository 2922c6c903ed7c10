"""Deciding when the frameworks' process-wide DeepSpeed state can go."""

import gc
from typing import Any

from .._compat import engines
from . import accelerate, accelerate_state


def undo_if_unused(plugins: list[Any]) -> list[str]:
    """Undo it, and what these released plugins set, unless another Accelerator uses it. Returns notes."""
    plugins = [*plugins, *accelerate_state.plugins_in(accelerate_state.shared())]
    if not plugins:
        return []
    users = []
    if accelerate.active():  # Some may only await collection, so they are not held through it.
        gc.collect()
        users = accelerate.active()
    if not any(map(_may_shard, users)):
        accelerate_state.stop_sharding_new_models(plugins)
    if users:
        return [
            f"accelerate's process-wide DeepSpeed state stays, because {len(users)} other Trainer(s) or "
            "Accelerator(s) use it. It goes when the last of them is released."
        ]
    accelerate_state.reset()
    return []


def _may_shard(accelerator: Any) -> bool:
    """Whether it runs ZeRO-3, or has yet to load and prepare its model."""
    stages = [engines.stage_of(engine) for engine in accelerate.prepared_engines(accelerator)]
    return not stages or 3 in stages
