"""The teardown itself: check, secure the weights, release."""

from .runner import release

__all__ = ["release"]
