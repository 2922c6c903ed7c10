"""State out of and into an engine that goes on running: the weights calls, and `snapshot`."""

from .loading import load_weights
from .saving import save_weights
from .snapshots import snapshot
from .streaming import iter_weights

__all__ = ["iter_weights", "load_weights", "save_weights", "snapshot"]
