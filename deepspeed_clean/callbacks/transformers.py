"""`watch()` for a transformers or TRL Trainer."""

from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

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
