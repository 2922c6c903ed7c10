"""`TrainingArguments` that serve more than one run.

A run fills in what was "auto" in their DeepSpeed configuration, and an evaluation deletes its optimizer's section.
"""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch import nn

from .._compat import partitions
from ..engine.view import modules_in, parameters_in
from ..errors import warn
from . import accelerate_state
from .framework import imported

if TYPE_CHECKING:
    from transformers import TrainingArguments

_LOADED_WHOLE = (
    "These ZeRO-3 TrainingArguments were made before the last release, so this model was loaded whole on every rank, "
    "and is sharded only now. To shard it as it loads, make new TrainingArguments before you load it, or give the "
    "Trainer a model_init."
)

_released: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # They are whole because a teardown made them so.


def renew(args: TrainingArguments, kind: type | None = None) -> None:
    """Read the configuration anew, as their constructor did. With ZeRO-3, `from_pretrained` shards from now on."""
    from accelerate.utils import DeepSpeedPlugin
    from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

    args.hf_deepspeed_config = (kind or HfTrainerDeepSpeedConfig)(args.deepspeed)
    args.hf_deepspeed_config.trainer_config_process(args)
    args.deepspeed_plugin = DeepSpeedPlugin(hf_ds_config=args.hf_deepspeed_config)


def renew_if_used(args: TrainingArguments) -> None:
    kind = type(getattr(args, "hf_deepspeed_config", None))
    if _can_renew(args) and (getattr(args.deepspeed_plugin, "_selected", False) or kind is _config_after_release()):
        renew(args, kind)


def _can_renew(args: TrainingArguments) -> bool:
    """Return whether the configuration can be read again.

    A tool may have written the configuration to a temporary file, or have made the plugin by itself.
    """
    is_readable = isinstance(args.deepspeed, dict) or (args.deepspeed and os.path.exists(args.deepspeed))
    return bool(is_readable and hasattr(args, "hf_deepspeed_config"))


@contextlib.contextmanager
def hiding(args: TrainingArguments, flag: str) -> Iterator[None]:
    """Switch a flag off for this block, in which a new Trainer would refuse to combine it with DeepSpeed."""
    value = getattr(args, flag)
    try:
        setattr(args, flag, value and args.deepspeed_plugin is None)
        yield
    finally:
        setattr(args, flag, value)


def set_precision(args: TrainingArguments) -> None:
    """Set the precision as a new Accelerator would. transformers 4 passes it through the environment."""
    chosen = "fp16" if args.fp16 else "bf16" if args.bf16 else os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    args.deepspeed_plugin.set_mixed_precision(getattr(args, "mixed_precision", chosen))


def ready_for_reuse(args: TrainingArguments, model: nn.Module | None) -> None:
    """Renew them for another Trainer, and leave `from_pretrained` as it is."""
    _released.update([] if model is None else modules_in(model))
    if _can_renew(args):
        with accelerate_state.keeping_load_settings():
            renew(args, _config_after_release())


@functools.cache
def _config_after_release() -> type:
    from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

    class ConfigAfterRelease(HfTrainerDeepSpeedConfig):  # type: ignore[misc]
        def trainer_config_finalize(self, args: TrainingArguments, model: nn.Module, num_training_steps: int) -> None:
            if self.is_zero3() and _was_loaded_whole(model):
                warn(_LOADED_WHOLE)
            super().trainer_config_finalize(args, model, num_training_steps)

        def __reduce__(self) -> tuple[object, ...]:
            """Pickle as the base class: each checkpoint has the arguments, and must open without this package."""
            return object.__new__, (HfTrainerDeepSpeedConfig,), vars(self)

    return ConfigAfterRelease


def _was_loaded_whole(model: nn.Module) -> bool:
    kinds = imported("transformers.modeling_utils:PreTrainedModel")
    loaded = (module for module in modules_in(model) if isinstance(module, kinds) and module not in _released)
    return any(not any(map(partitions.is_partitioned, parameters_in(module))) for module in loaded)
