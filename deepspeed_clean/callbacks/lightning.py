"""`watch()` for a Lightning Trainer."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from . import WatchingCallback

if TYPE_CHECKING:
    from lightning import LightningModule, Trainer

# A Trainer refuses callbacks from the other of Lightning's two packages.
if TYPE_CHECKING or "lightning.pytorch" in sys.modules or "pytorch_lightning" not in sys.modules:
    from lightning.pytorch import Callback
else:
    from pytorch_lightning import Callback


class WatchCallback(WatchingCallback, Callback):  # type: ignore[misc]
    """Watches each `fit()`."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(trainer.strategy.model)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._watch is not None:
            self._watch.__exit__(type(exception), exception, None)
