"""Weights out of and into an engine that goes on running: `iter_weights()`, `save_weights()` and `load_weights()`."""

from .loading import load_weights
from .saving import save_weights
from .streaming import iter_weights

__all__ = ["iter_weights", "load_weights", "save_weights"]
