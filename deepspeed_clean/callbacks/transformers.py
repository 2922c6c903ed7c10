"""`watch()` and `recoverable()` for a transformers or TRL Trainer."""

from datetime import timedelta
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..distributed import DEFAULT_TIMEOUT, seconds_in
from ..errors import OptionError
from ..recovery import splitting
from . import WatchingCallback


class WatchCallback(WatchingCallback, TrainerCallback):  # type: ignore[misc]
    """Watches each `train()`. If that raises, the watch ends with the engine or at the next `train()`."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._start(kwargs["model"])

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._stop()


def split_batches_on_oom(trainer: Trainer, *, timeout: float | timedelta = DEFAULT_TIMEOUT) -> None:
    """Make the Trainer repeat a step that runs out of memory on any rank, in smaller micro-batches.

    Args:
        trainer: A transformers Trainer, or TRL's `SFTTrainer` or `DPOTrainer`. Every rank passes its own.
        timeout: How many seconds to wait for the other ranks at any one point.
    """
    if not isinstance(trainer, Trainer):
        raise OptionError(f"Expected a transformers Trainer, not {type(trainer).__name__}.")
    splitting.install(trainer, seconds_in(timeout))
