"""A running model's whole weights, bucket after bucket. It changes nothing."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .._compat import HOST, accelerator, distributed, fp8, partitions, pytorch, storages
from ..distributed import RankAgreement, collectives
from ..distributed.collectives import StoppedError
from ..engine import listing
from ..engine.listing import Unit, Weight
from ..memory import copying
from ..memory.copying import Copier, Pair
from ..shards import masters, zero3
from ..shards.gather import Gather, in_runs, in_step, longest_part
from ..shards.sharded import ShardedTensor
from . import splits

T = TypeVar("T")
Kind = tuple[torch.Size, torch.dtype]
Source = ShardedTensor | torch.Tensor

# Two buckets' buffers are in use at a time, and gloo makes one more copy of each.
BUCKET_BYTES = 32 * 2**20
_LARGEST_MESSAGE_ON_DEVICE = 128 * 2**20
_LARGEST_PINNED = 2 * BUCKET_BYTES
_PADDING = 8  # Bytes by which one rank's shard of a tensor can be longer than the average.


def allocate(kinds: Sequence[Kind], device: torch.device) -> list[torch.Tensor]:
    like = torch.empty(0, dtype=torch.uint8, device=device)  # Inside `zero.Init`, `torch.empty` changes float dtypes.
    return [like.new_empty(shape, dtype=dtype) for shape, dtype in kinds]


def _pinned_if_worth_it(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    like = torch.empty(0, dtype=torch.uint8, device=HOST)
    if copying.SMALL < shape.numel() * dtype.itemsize <= _LARGEST_PINNED:
        with contextlib.suppress(RuntimeError):  # The driver may refuse.
            return like.new_empty(shape, dtype=dtype, pin_memory=True)
    return like.new_empty(shape, dtype=dtype)


class PinnedWhileDropped:
    """Allocates a stream's tensors on the host: pinned, as long as the caller drops each before it takes the next.

    PyTorch's cache then hands out the same few blocks again and again, and the GPU fills them at the link's speed.
    """

    def __init__(self) -> None:
        self._given: list[storages.WeakRef] = []
        self._count = 0

    def __call__(self, kinds: Sequence[Kind], device: torch.device) -> list[torch.Tensor]:
        self._given = [each for each in self._given if not each.expired()][:2]
        is_dropping = len(self._given) <= 1 < self._count  # The loop's variable still has the last one.
        made = [_pinned_if_worth_it(*kind) for kind in kinds] if is_dropping else allocate(kinds, device)
        self._given += (storages.WeakRef(each.untyped_storage()) for each in made)
        self._count += len(made)
        return made


@dataclass
class Channel:
    """What the buckets of one stream share."""

    agreement: RankAgreement
    is_private: bool  # The process groups are out of step, so each bucket goes through a gloo group of its own.
    numbers: "itertools.count[int]" = field(default_factory=itertools.count)
    copier: Copier = field(default_factory=Copier)
    allocate_on_host: Callable[[Sequence[Kind], torch.device], list[torch.Tensor]] = allocate


class Bucket:
    """No all-gather starts before every rank has come for it, so a rank can leave between any two calls."""

    def __init__(self, sources: Sequence[Source], channel: Channel, device: torch.device | None) -> None:
        """With no device, this rank sends its parts and keeps nothing."""
        self._sources, self._channel, self._device = sources, channel, device
        self._groups: dict[dist.ProcessGroup, dict[int, ShardedTensor]] = {}
        for index, source in enumerate(sources):
            if isinstance(source, ShardedTensor) and source.group is not None and source.ranks > 1:
                self._groups.setdefault(source.group, {})[index] = source
        self._gathers: list[Gather] | None = None
        self._wholes: list[torch.Tensor] = []

    def _widest(self, group: dist.ProcessGroup) -> int:
        sources = self._groups[group].values()
        is_on_host = self._channel.is_private or distributed.is_gloo(group)
        largest = BUCKET_BYTES if is_on_host else _LARGEST_MESSAGE_ON_DEVICE
        return min(sum(source.nbytes for source in sources), largest) // group.size() + _PADDING * len(sources)

    @property
    def can_run_ahead(self) -> bool:
        """Return whether one all-gather on each group is enough.

        A second would come between the caller's collectives.
        """
        return not self._channel.is_private and all(
            longest_part(list(sources.values())) <= self._widest(group) for group, sources in self._groups.items()
        )

    def start(self) -> None:
        """Needs every rank of the agreement. A bucket that cannot run ahead has arrived when this returns."""
        if self._gathers is not None:
            return
        agreement, is_private, runs_ahead = self._channel.agreement, self._channel.is_private, self.can_run_ahead
        number = next(self._channel.numbers)
        self._gathers = [
            Gather(group, list(sources.values()), agreement.timeout, is_private, self._widest(group))
            for group, sources in self._groups.items()
        ]
        if not runs_ahead:
            self._allocate()
        with in_step(self._gathers, agreement):
            agreement.agree("gather a bucket")
            for each in self._gathers:
                each.series.connect(f"{agreement.call}.{number}")
                each.start()
            if not runs_ahead:
                self._receive()

    def finish(self) -> list[torch.Tensor]:
        """Return a new, contiguous tensor for each source, or none at all without a device.

        It starts no collective.
        """
        self._allocate()
        try:
            self._receive()
        except StoppedError as error:
            self._channel.agreement.raise_failure(str(error))
        wholes, self._wholes = self._wholes, []
        list(self._channel.copier.copy(self._local_pairs(wholes)))
        for index, (whole, source) in enumerate(zip(wholes, self._sources, strict=False)):
            if isinstance(source, torch.Tensor) and not pytorch.is_ordinary(source):
                wholes[index] = source.detach().clone().to(whole.device)
        return wholes

    def _local_pairs(self, wholes: list[torch.Tensor]) -> Iterator[Pair]:
        """Yield the copies of the tensors that are all on this rank."""
        for whole, source in zip(wholes, self._sources, strict=False):
            if isinstance(source, torch.Tensor):
                if pytorch.is_ordinary(source):
                    yield whole, source
            elif source.ranks == 1:
                yield whole, source.own_elements().view(source.shape)

    def _allocate(self) -> None:
        if self._device is not None and not self._wholes:
            make = self._channel.allocate_on_host if self._device == HOST else allocate
            self._wholes = make([(source.shape, source.dtype) for source in self._sources], self._device)

    def _receive(self) -> None:
        for each, indexes in zip(self._gathers or (), self._groups.values(), strict=False):
            each.run((self._wholes[index] if self._wholes else None for index in indexes), int, self._channel.copier)
        self._gathers = []


def runs_of(items: Iterable[T], sizes: Iterable[int]) -> Iterator[list[T]]:
    """Yield the items in runs that fill a bucket each."""
    return in_runs(zip(items, sizes, strict=True), BUCKET_BYTES)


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
        """Return the process groups through which this rank gathers."""
        sources = [self.source_of(weight.tensor) for weight in self.inputs if weight.tensor is not None]
        found = [source.group for source in sources if isinstance(source, ShardedTensor)]
        found += [weight.split.group for weight in self.inputs if weight.split]
        return [group for group in dict.fromkeys(found) if group is not None and group.size() > 1]

    def run(
        self, channel: Channel, device: torch.device | None, check: Callable[[], None]
    ) -> Generator[tuple[str, torch.Tensor], None, None]:
        """Needs every rank of the agreement. One with no device is given nothing. `check` precedes each bucket."""
        agreement, is_split = channel.agreement, any(weight.split for weight in self.inputs)
        batches = list(runs_of(self.units, map(self._size_of, self.units)))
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

    def _bucket(self, batch: list[Unit], channel: Channel, device: torch.device | None) -> Bucket:
        """Return a batch's bucket. What needs more than a copy is put together on the accelerator."""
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
        """Make a batch's outputs from what has arrived.

        A tied weight can be in two units, and then each has a copy of its own.
        """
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
        results = [
            listing.cast_values(each.name, result, each.dtype) for result, each in zip(results, outputs, strict=True)
        ]
        copying.move([result for result in results if result.device != device], device, copier=channel.copier)
        return collections.deque(zip((weight.name for weight in outputs), results, strict=True))

    def _join(self, inputs: list[Weight], values: list[Any], channel: Channel, device: torch.device | None) -> None:
        """Make the values of split weights whole, by a second gather across the ranks that have their parts."""
        split = {index: weight for index, weight in enumerate(inputs) if weight.split}
        pieces = {index: splits.pieces_of(each, values[index], self._widened(each)) for index, each in split.items()}
        bucket = Bucket(list(itertools.chain(*pieces.values())), channel, device)
        bucket.start()
        arrived = iter(bucket.finish())
        for index, weight in split.items() if device else ():
            values[index] = splits.joined(weight, list(itertools.islice(arrived, len(pieces[index]))))
