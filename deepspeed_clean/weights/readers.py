"""The loops that are reading a model's weights, so that a load or a restore in the middle of one is noticed."""

import weakref
from collections.abc import Iterable

import torch

_readers: "weakref.WeakSet[Reader]" = weakref.WeakSet()


class Reader:
    def __init__(self, tensors: Iterable[torch.Tensor | None]) -> None:
        self.tensors, self.is_outdated = set(tensors), False
        _readers.add(self)


def note_writing(tensors: Iterable[torch.Tensor]) -> None:
    """Tell the loops over these tensors, and autocast, that what they have read is out of date."""
    written = set(tensors)
    for reader in list(_readers):
        reader.is_outdated |= not written.isdisjoint(reader.tensors)
    torch.clear_autocast_cache()
