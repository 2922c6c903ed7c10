"""`remedy=True`: each cure starts when its cause has been found, and is recorded."""

import gc
from collections import Counter

import torch.distributed as dist

from ..._compat import blocks, partitions, pytorch
from ...distributed import RankAgreement
from ...engine.view import Engine
from ...errors import RankError
from ...memory import caches
from ...reports import Action
from ...shards import zero3
from ..evidence.sampling import Device, Sample, Sampler
from ..judging.causes import Cause, Kind
from ..judging.gathered import Gathered
from .allocator import AllocatorRemedy

_STEPS_BETWEEN = 8  # For what is slow: a full collection, and trimming the heap.

_SECONDS = 10


class Remedies:
    def __init__(self, rank: int, sampler: Sampler, gathered: Gathered) -> None:
        self.step = 0
        self.notes: dict[str, None] = {}
        self.allocator: AllocatorRemedy | None = None
        self._rank, self._sampler, self._gathered = rank, sampler, gathered
        self._treated: dict[Kind, Cause] = {}
        self._failed: set[Kind] = set()
        self._refused: set[int | None] = set()  # The numbers of parameters that could not be partitioned.
        self._first: dict[str, int] = {}
        self._times: Counter[str] = Counter()
        self._level = self._collected_at = 0
        self._collection_gap = _STEPS_BETWEEN

    def actions(self) -> list[Action]:
        return [Action(rank=self._rank, step=self._first[what], what=what, times=n) for what, n in self._times.items()]

    def cures(self, cause: Cause) -> bool:
        return cause.kind in self._treated and not (cause.kind is Kind.GATHERED and self._refused)

    def treat(self, cause: Cause) -> None:
        if cause.kind in self._treated or cause.kind in self._failed:
            return
        if cause.kind is Kind.FRAGMENTATION and self._sampler.gpu is not None:
            self.allocator = AllocatorRemedy(self._sampler.gpu, self._record)
        elif cause.kind is Kind.GARBAGE:
            self._collect_all(cause)
        elif cause.kind is Kind.GATHERED:
            self._gathered.find_parameters()
        elif cause.kind is not Kind.HEAP_GAPS:
            return
        self._treated[cause.kind] = cause

    def before_forward(self, engine: Engine) -> None:
        if Kind.GATHERED not in self._treated:
            return
        try:
            if repartition(self._gathered, engine, self._refused):
                self._record("partitioned parameters that were left gathered")
        except RankError:
            self._give_up(Kind.GATHERED, "not every rank runs watch(remedy=True) on the same steps")
        if self._refused:
            self.notes["Parameters stay gathered that are in use, edited, on disk or in an open block."] = None

    def after_step(self, device: Device, sample: Sample) -> None:
        if self.allocator is not None:
            self.allocator.after_step(device)
        if (garbage := self._treated.get(Kind.GARBAGE)) is not None:
            self._collect(garbage, sample.allocated if garbage.on_gpu else sample.heap)
        if Kind.HEAP_GAPS in self._treated and self.step % _STEPS_BETWEEN == 0:
            self._trim(self._treated[Kind.HEAP_GAPS])

    def undo(self) -> None:
        if self.allocator is not None:
            self.allocator.undo()

    def _record(self, what: str) -> None:
        self._first.setdefault(what, self.step)
        self._times[what] += 1

    def _give_up(self, kind: Kind, reason: str) -> None:
        self._failed.add(kind)
        self._treated.pop(kind)
        self.notes[f"The remedy for {kind.value[0]} stopped, because {reason}."] = None

    def _live(self, cause: Cause) -> int:
        sample = self._sampler.exact_sample()
        return sample.allocated if cause.on_gpu else sample.heap

    def _collect(self, cause: Cause, live: int) -> None:
        """Collect when memory has grown: the young objects, which is quick, and all only if that was not enough."""
        if live - self._level < cause.per_step / 2:
            self._level = min(self._level, live)
            return
        gc.collect(1)
        self._record("collected young garbage")
        is_due = self.step - self._collected_at >= self._collection_gap
        if is_due and (live := self._live(cause)) - self._level >= 2 * cause.per_step:
            self._collect_all(cause)
            if live - self._level < cause.per_step:  # Something else is growing.
                self._collection_gap *= 2

    def _collect_all(self, cause: Cause) -> None:
        gc.collect()
        self._record("collected all garbage")
        self._level, self._collected_at = self._live(cause), self.step

    def _trim(self, cause: Cause) -> None:
        before = self._sampler.exact_sample().anonymous
        caches.trim_heap()
        self._record("returned malloc's free pages to the system")
        if before - self._sampler.exact_sample().anonymous < cause.per_step:
            self._give_up(Kind.HEAP_GAPS, "malloc has no free pages to return")


def repartition(gathered: Gathered, engine: Engine, refused: set[int | None]) -> bool:
    """Needs every rank, but waits only briefly. Returns whether it released any parameter, and updates `refused`.

    A rank that alone released a parameter would later gather it alone, and hang. So the ranks agree on each.
    """
    left = {partitions.number_of(param): param for param in gathered.left()}
    refused.intersection_update(left)
    if left.keys() == refused or pytorch.is_backward_running():
        return False
    params, own = list(left.values()), set(engine.params)
    busy = {param for block in blocks.open_on(params) for param in blocks.parameters_of(block)}
    # This model is about to start. Another may be in the middle of its forward pass, and calling this one.
    busy.update(param for param in params if param not in own and partitions.is_in_use(param))
    ready = [key for key, param in left.items() if param not in busy and zero3.matches_its_shard(param)]
    groups = filter(None, set(map(partitions.group_of, params)))
    ranks = {rank for group in groups for rank in dist.get_process_group_ranks(group)}
    agreement = RankAgreement(ranks, _SECONDS, "watch(remedy=True)", channel="watch/")
    point = f"forward {gathered.forwards} after step {engine.updates}"
    agreed = set(agreement.agree(point, ready, lambda each: list(set(ready).intersection(*each.values()))))
    for number in agreed:
        zero3.repartition(left[number], write=False)
    refused.update(left)
    refused.difference_update(agreed)
    return bool(agreed)
