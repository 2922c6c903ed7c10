"""`watch()` for a Lightning Trainer."""

import sys
from typing import TYPE_CHECKING, Any

from .base import Watching

# A Trainer refuses callbacks from the other of Lightning's two packages.
if TYPE_CHECKING or "lightning.pytorch" in sys.modules or "pytorch_lightning" not in sys.modules:
    from lightning.pytorch import Callback
else:
    from pytorch_lightning import Callback


class WatchCallback(Watching, Callback):
    """Watches each `fit()`."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._start(trainer.strategy.model)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._stop()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._watch is not None:
            self._watch.__exit__(type(exception), exception, None)
