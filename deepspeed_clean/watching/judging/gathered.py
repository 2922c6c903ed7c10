"""ZeRO-3 parameters that are still whole when a forward pass starts."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ... import heap
from ..._compat import module_stack, partitions
from ...engine import registry
from ...engine.inventory import named_tensors
from ...engine.view import Engine
from ...reports import Phase
from .causes import Cause, Kind

_SMALLEST = 16 * 2**10
_STEPS_RUNNING = 8  # Fewer are an evaluation, or a block that the program leaves soon.


class Gathered:
    def __init__(self, engine: Engine) -> None:
        self._params: list[weakref.ref[nn.Parameter]] = []
        self._last_left = self._most = self._first = self._running = self.forwards = self._count = 0
        self._largest: Callable[[], Any] = lambda: None
        self._phase: Phase = "between steps"
        # Other engines' models count too: nothing ever releases the parameters of one that is not stepped.
        self._follow([*engine.params, *(p for root in module_stack.models() for p in root.parameters())])

    def find_parameters(self) -> None:
        """Follow the parameters of models that have no engine too. Searches the heap."""
        self._follow(heap.instances(nn.Parameter))

    def _follow(self, params: list[nn.Parameter]) -> None:
        self._params = list(map(weakref.ref, dict.fromkeys(filter(partitions.is_partitioned, params))))

    def left(self) -> list[nn.Parameter]:
        return partitions.left_gathered(map(weakref.ref.__call__, self._params))

    def see_forward(self) -> None:
        left = self.left()
        if (nbytes := sum(param.nbytes for param in left)) > self._most:
            self._largest, self._count = weakref.ref(max(left, key=lambda param: param.nbytes)), len(left)
            # A step partitions all of its model, so within an accumulation it is backward that left them.
            self._most, self._phase = nbytes, "backward" if self.forwards else "between steps"
        self.forwards += 1

    def see_step(self) -> list[Cause]:
        nbytes, self._most, self.forwards = self._most, 0, 0
        self._running = self._running + 1 if nbytes >= _SMALLEST else 0
        self._first = nbytes if self._running == 1 else self._first
        if self._running < _STEPS_RUNNING or nbytes <= self._last_left:
            return []
        self._last_left = nbytes
        per_step = max(nbytes - self._first, 0) / (self._running - 1)
        on_gpu = torch.cuda.is_initialized()
        return [Cause(Kind.GATHERED, per_step, on_gpu, self._phase, self._names(), nbytes)]

    def has_stopped(self) -> bool:
        return not self._running

    def _names(self) -> str | None:
        name = named_tensors(engine.model for engine in registry.find()).get(self._largest())
        return f"{name} and {self._count - 1} more" if name and self._count > 1 else name
