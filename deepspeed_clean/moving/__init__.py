"""State out of and into an engine that goes on running: the weights calls, `sleep` and `snapshot`."""

from .loading import load_weights
from .pausing import asleep, sleep, wake
from .saving import save_weights
from .snapshots import snapshot
from .streaming import iter_weights

__all__ = ["asleep", "iter_weights", "load_weights", "save_weights", "sleep", "snapshot", "wake"]
