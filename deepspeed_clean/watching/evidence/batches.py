"""What can be told from the inputs and outputs of the forward passes, without keeping any."""

import sys
from collections import UserDict
from collections.abc import Iterator
from itertools import islice

import torch

from ..._compat import autograd

_MOST_SHAPES = 512
_MOST_ITEMS = 16


class Batches:
    def __init__(self) -> None:
        self.size = 0  # Of the latest batch: the elements in its tensors.
        self.largest = 0
        self.records = 0  # How often a batch has been larger than all before it.
        self.is_record = False
        self._shapes: set[int] = set()
        self._token = object()
        self._unattached = sys.getrefcount(self._token)
        self._wants_graph = True

    @property
    def shapes(self) -> int:
        """Return how many shapes have been seen. It stops counting where the libraries' caches of kernels are full."""
        return len(self._shapes)

    @property
    def graphs(self) -> int:
        """Return how many steps' autograd graphs are alive."""
        return sys.getrefcount(self._token) - self._unattached

    def see_inputs(self, inputs: object) -> None:
        shapes = [tensor.shape for tensor in _tensors_in(inputs) if not tensor.is_nested]
        self.size = sum(shape.numel() for shape in shapes)
        self.is_record = 0 < self.largest < self.size
        self.records += self.is_record
        self.largest = max(self.largest, self.size)
        if len(self._shapes) < _MOST_SHAPES:
            self._shapes.add(hash(tuple(shapes)))

    def see_outputs(self, outputs: object) -> None:
        if self._wants_graph:
            self._wants_graph = not any(autograd.attach_to_graph(each, self._token) for each in _tensors_in(outputs))

    def end_step(self) -> None:
        self._wants_graph = True


def _tensors_in(value: object, depth: int = 4) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth:
        inner = value.data if isinstance(value, UserDict) else value  # A tokenizer's batch is one.
        items = inner.values() if isinstance(inner, dict) else inner if isinstance(inner, (list, tuple)) else ()
        for item in islice(items, _MOST_ITEMS):
            yield from _tensors_in(item, depth - 1)
