"""Weights out of and into an engine that goes on running: to a loop, to files or to vLLM, and back."""

from .loading import load_weights
from .saving import save_weights
from .sending import send_weights
from .streaming import iter_weights

__all__ = ["iter_weights", "load_weights", "save_weights", "send_weights"]
