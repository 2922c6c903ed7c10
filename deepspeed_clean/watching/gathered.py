"""ZeRO-3 parameters that are still whole when a forward pass starts: noticing them, and partitioning them again."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .._compat import blocks, census, engines, module_stack, partitions, pytorch, stepping
from ..memory import owners
from ..ranks.meeting import Meeting
from ..reports import Phase
from .causes import Cause, Kind

_SMALLEST = 16 * 2**10
_STEPS_RUNNING = 8  # Fewer are an evaluation, or a block that the program leaves soon.
_SECONDS = 10


class Gathered:
    def __init__(self, engine: Any) -> None:
        self.refused: set[int | None] = set()  # The numbers of those that could not be partitioned.
        self._params: list[weakref.ref[Any]] = []
        self._last_left = self._most = self._first = self._running = self._forwards = self._count = 0
        self._largest: Callable[[], Any] = lambda: None
        self._phase: Phase = "between steps"
        # Other engines' models count too: nothing ever releases the parameters of one that is not stepped.
        self._follow(
            [*engines.parameters_of(engine), *(p for root in module_stack.models() for p in root.parameters())]
        )

    def find_parameters(self) -> None:
        """Also those of models that have no engine. Searches the heap."""
        self._follow(census.instances(nn.Parameter))

    def _follow(self, params: list[Any]) -> None:
        self._params = list(map(weakref.ref, dict.fromkeys(filter(partitions.is_partitioned, params))))

    def left(self) -> list[Any]:
        return partitions.left_gathered(map(weakref.ref.__call__, self._params))

    def see_forward(self) -> None:
        left = self.left()
        if (nbytes := sum(param.nbytes for param in left)) > self._most:
            self._largest, self._count = weakref.ref(max(left, key=lambda param: param.nbytes)), len(left)
            # A step partitions all of its model, so within an accumulation it is backward that left them.
            self._most, self._phase = nbytes, "backward" if self._forwards else "between steps"
        self._forwards += 1

    def see_step(self) -> list[Cause]:
        nbytes, self._most, self._forwards = self._most, 0, 0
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
        name = owners.named_tensors(census.with_models().values()).get(self._largest())
        return name and name + f" and {self._count - 1} more" * (self._count > 1)

    def repartition(self, engine: Any) -> bool:
        """Needs every rank, but waits only briefly. Returns whether it released any parameter.

        A rank that alone released a parameter would later gather it alone, and hang. So the ranks agree on each.
        """
        left = {partitions.number_of(param): param for param in self.left()}
        self.refused &= left.keys()
        if left.keys() == self.refused or pytorch.is_backward_running():
            return False
        params, own = list(left.values()), set(engines.parameters_of(engine))
        busy = {param for block in blocks.open_on(params) for param in blocks.parameters_of(block)}
        # This model is about to start. Another may be in the middle of its forward pass, and calling this one.
        busy.update(param for param in params if param not in own and partitions.is_in_use(param))
        ready = [key for key, param in left.items() if param not in busy and partitions.matches_its_shard(param)]
        meeting = Meeting(_ranks_of(params), _SECONDS, "watch(remedy=True)", channel="watch/")
        point = f"forward {self._forwards} after step {stepping.updates(engine)}"
        agreed = set(meeting.agree(point, ready, lambda each: list(set(ready).intersection(*each.values()))))
        for number in agreed:
            partitions.repartition(left[number], write=False)
        self.refused = left.keys() - agreed
        return bool(agreed)


def _ranks_of(params: Sequence[Any]) -> set[int]:
    groups = set(map(partitions.group_of, params))
    return {rank for group in groups if group is not None for rank in dist.get_process_group_ranks(group)}
