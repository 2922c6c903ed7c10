"""One bucket of a stream: tensors that are gathered together, perhaps while the caller uses the bucket before."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from .._compat import distributed, pytorch
from ..memory.copying import Copier, Pair
from ..ranks import RankAgreement
from ..ranks.collectives import StoppedError
from .gather import Gather, in_step, longest_part
from .sharded import ShardedTensor

Source = ShardedTensor | torch.Tensor

# Two buckets' buffers are in use at a time, and gloo makes one more copy of each.
BYTES = 32 * 2**20
_LARGEST_MESSAGE_ON_DEVICE = 128 * 2**20
_PADDING = 8  # Bytes by which one rank's shard of a tensor can be longer than the average.


@dataclass
class Channel:
    """What the buckets of one stream share."""

    agreement: RankAgreement
    is_private: bool  # The process groups are out of step, so each bucket goes through a gloo group of its own.
    numbers: "itertools.count[int]" = field(default_factory=itertools.count)
    copier: Copier = field(default_factory=Copier)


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
        largest = BYTES if is_on_host else _LARGEST_MESSAGE_ON_DEVICE
        return min(sum(source.nbytes for source in sources), largest) // group.size() + _PADDING * len(sources)

    @property
    def can_run_ahead(self) -> bool:
        """Whether it takes just one all-gather on each group. A second would come between the caller's collectives."""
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
        """A new, contiguous tensor for each source, or none at all without a device. It starts no collective."""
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
        """For the tensors that are all on this rank."""
        for whole, source in zip(wholes, self._sources, strict=False):
            if isinstance(source, torch.Tensor):
                yield from [(whole, source)] * pytorch.is_ordinary(source)
            elif source.ranks == 1:
                yield whole, source.own_elements().view(source.shape)

    def _allocate(self) -> None:
        if self._device is not None and not self._wholes:
            self._wholes = allocate([(source.shape, source.dtype) for source in self._sources], self._device)

    def _receive(self) -> None:
        for each, indexes in zip(self._gathers or (), self._groups.values(), strict=False):
            each.run((self._wholes[index] if self._wholes else None for index in indexes), int, self._channel.copier)
        self._gathers = []


def allocate(kinds: Sequence[tuple[torch.Size, torch.dtype]], device: torch.device) -> list[torch.Tensor]:
    like = torch.empty(0, dtype=torch.uint8, device=device)  # Inside `zero.Init`, `torch.empty` changes float dtypes.
    return [like.new_empty(shape, dtype=dtype) for shape, dtype in kinds]
