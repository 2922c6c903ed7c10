"""Says what has happened, and how to go on, when an engine runs after its process group has been destroyed."""

from contextlib import ExitStack

from ..engine import lost_groups
from ..engine.events import TRAINING


def apply(undo: ExitStack) -> None:
    TRAINING.observe(undo, lost_groups.around_training)
