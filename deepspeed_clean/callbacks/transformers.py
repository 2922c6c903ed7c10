"""`watch()` for a transformers or TRL Trainer."""

from typing import Any

from transformers import TrainerCallback

from .base import Watching


class WatchCallback(Watching, TrainerCallback):  # type: ignore[misc]
    """Watches each `train()`. If that raises, the watch ends with the engine or at the next `train()`."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._start(kwargs["model"])

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()
