"""A running model's whole weights, bucket after bucket. It changes nothing."""

import collections
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .._compat import accelerator, fp8, partitions
from ..memory import transfer
from ..ranks import collectives
from . import buckets, casting, masters, splits, zero3
from .buckets import Bucket, Channel, Source
from .listing import Weight
from .sharded import ShardedTensor


class Unit(NamedTuple):
    """Weights that are gathered together, and what is made of them."""

    inputs: Sequence[Weight]
    outputs: Sequence[Weight]
    compute: Callable[[list[torch.Tensor]], list[torch.Tensor]] | None = None  # It may overwrite its arguments.


def units_of(weights: Iterable[Weight]) -> list[Unit]:
    return [Unit([weight], [weight]) for weight in weights]


@dataclass(frozen=True)
class Stream:
    units: Sequence[Unit]
    dtype: torch.dtype | None
    masters: Mapping[Any, ShardedTensor] | None  # None: the model's own precision.

    def _widened(self, weight: Weight) -> torch.dtype:
        is_wanted = self.masters is not None and weight.can_cast and weight.dtype.itemsize == 2
        return torch.float32 if is_wanted else weight.dtype

    def _as_given(self, weight: Weight) -> Weight:
        return replace(weight, dtype=self.dtype if self.dtype and weight.can_cast else self._widened(weight))

    @property
    def outputs(self) -> list[Weight]:
        return [self._as_given(weight) for unit in self.units for weight in unit.outputs]

    @property
    def inputs(self) -> list[Weight]:
        return [weight for unit in self.units for weight in unit.inputs]

    def source_of(self, tensor: Any) -> Source:
        if self.masters and tensor in self.masters:
            return masters.with_edits(tensor, self.masters[tensor])
        return zero3.current_part_of(tensor) if partitions.is_partitioned(tensor) else fp8.values_of(tensor)

    def groups(self) -> list[dist.ProcessGroup]:
        """Those through which this rank gathers."""
        sources = [self.source_of(weight.tensor) for weight in self.inputs if weight.tensor is not None]
        found = [source.group for source in sources if isinstance(source, ShardedTensor)]
        found += [weight.split.group for weight in self.inputs if weight.split]
        return [group for group in dict.fromkeys(found) if group is not None and group.size() > 1]

    def run(
        self, channel: Channel, device: torch.device | None, check: Callable[[], None]
    ) -> Generator[tuple[str, torch.Tensor], None, None]:
        """Needs every rank of the agreement. One with no device is given nothing. `check` precedes each bucket."""
        agreement, is_split = channel.agreement, any(weight.split for weight in self.inputs)
        batches = list(self._batches())
        queue = collections.deque(self._bucket(batch, channel, device) for batch in batches)
        try:
            with channel.copier, agreement.attempt("stream the weights"):
                for batch in batches:
                    check()
                    queue[0].start()
                    if len(queue) > 1 and not is_split and queue[1].can_run_ahead:
                        queue[1].start()
                    ready = self._finish(batch, queue.popleft().finish(), channel, device)
                    is_last = not queue
                    try:
                        while len(ready) > is_last:
                            yield ready.popleft()
                    except GeneratorExit:
                        agreement.leave(f"Rank {agreement.rank} left the loop over the weights early.")
                        raise
                agreement.agree("end the stream")  # Before the last tensor, after which a caller may well stop.
        finally:
            queue.clear()
            collectives.has_left_any_running()  # It drops the buffers of those that have ended.
        while batches and ready:
            yield ready.popleft()

    def _size_of(self, unit: Unit) -> int:
        taken = sum(weight.shape.numel() * self._widened(weight).itemsize for weight in unit.inputs)
        return max(taken, sum(self._as_given(weight).nbytes for weight in unit.outputs))

    def _batches(self) -> Iterator[list[Unit]]:
        batch: list[Unit] = []
        used = 0
        for unit, size in zip(self.units, map(self._size_of, self.units), strict=True):
            if batch and used + size > buckets.BYTES:
                yield batch
                batch, used = [], 0
            batch.append(unit)
            used += size
        if batch:
            yield batch

    def _bucket(self, batch: list[Unit], channel: Channel, device: torch.device | None) -> Bucket:
        """What needs more than a copy is put together on the accelerator."""
        inputs = [weight for unit in batch for weight in unit.inputs]
        is_cast = any(self._as_given(weight).dtype != self._widened(weight) for weight in inputs)
        needs_work = is_cast or any(unit.compute for unit in batch)
        if any(weight.split for weight in inputs) or (device is not None and needs_work):
            device = accelerator.device()
        sources = [self.source_of(weight.tensor) for weight in inputs if weight.tensor is not None]
        return Bucket(sources, channel, device)

    @torch.no_grad()
    def _finish(
        self, batch: list[Unit], arrived: list[torch.Tensor], channel: Channel, device: torch.device | None
    ) -> collections.deque[tuple[str, torch.Tensor]]:
        """A tied weight can be in two units, and then each has a copy of its own."""
        inputs, own = [weight for unit in batch for weight in unit.inputs], iter(arrived)
        values: list[Any] = [None if weight.tensor is None else next(own, None) for weight in inputs]
        if any(weight.split for weight in inputs):
            self._join(inputs, values, channel, device and accelerator.device())
        if device is None:
            return collections.deque()
        widened = (value.to(self._widened(weight)) for weight, value in zip(inputs, values, strict=True))
        results: list[torch.Tensor] = []
        for unit in batch:
            arguments = list(itertools.islice(widened, len(unit.inputs)))
            results += unit.compute(arguments) if unit.compute else arguments
        outputs = [self._as_given(weight) for unit in batch for weight in unit.outputs]
        results = [casting.cast(each.name, result, each.dtype) for result, each in zip(results, outputs, strict=True)]
        transfer.move([result for result in results if result.device != device], device, copier=channel.copier)
        return collections.deque(zip((weight.name for weight in outputs), results, strict=True))

    def _join(self, inputs: list[Weight], values: list[Any], channel: Channel, device: torch.device | None) -> None:
        """Makes the values of split weights whole, by a second gather across the ranks that have their parts."""
        split = {index: weight for index, weight in enumerate(inputs) if weight.split}
        pieces = {index: splits.pieces_of(each, values[index], self._widened(each)) for index, each in split.items()}
        bucket = Bucket(list(itertools.chain(*pieces.values())), channel, device)
        bucket.start()
        arrived = iter(bucket.finish())
        for index, weight in split.items() if device else ():
            values[index] = splits.joined(weight, list(itertools.islice(arrived, len(pieces[index]))))
