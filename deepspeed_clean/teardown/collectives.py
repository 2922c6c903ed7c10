"""The only collectives of a teardown. Each has a timeout, and a meeting comes before it."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._compat import accelerator, pytorch
from .._compat.spread import Spread

_LARGEST_MESSAGE = 64 * 2**20


def _wait(work: Any, timeout: float) -> None:
    work.wait(timedelta(seconds=max(timeout, 0.001)))  # Zero would mean no limit.


def broadcast(tensor: torch.Tensor, source: int, group: dist.ProcessGroup, timeout: float) -> None:
    """Needs every rank of the group. `source` is a global rank."""
    message = tensor.to(_wire(group)).contiguous()
    _wait(dist.broadcast(message.view(-1).view(torch.uint8), source, group, async_op=True), timeout)
    tensor.copy_(message)


def _wire(group: dist.ProcessGroup | None) -> torch.device:
    """Where the backend wants its tensors."""
    return accelerator.HOST if pytorch.is_gloo(group) else accelerator.device()


class Gatherer:
    """Gathers spread tensors through one buffer, which is no larger than the largest of them."""

    def __init__(self, spreads: Sequence[Spread], timeout: float) -> None:
        largest = max(max(spread.shape.numel(), spread.ranks) * spread.dtype.itemsize for spread in spreads)
        size = min(largest, _LARGEST_MESSAGE)
        self._buffer = torch.empty(size + -size % 16, dtype=torch.uint8, device=_wire(spreads[0].group))
        self._timeout = timeout

    def gather(self, spread: Spread, whole: torch.Tensor | None, advance: Callable[[int], object]) -> None:
        """Needs every rank of the spread's group. A rank that passes no tensor only sends."""
        assert spread.group is not None
        flat = None if whole is None else whole.view(-1)
        if spread.offset == 0 and spread.span(spread.ranks - 1):
            self._from_all(spread, spread.group, flat)
        else:
            self._from_owners(spread, spread.group, flat)
        advance(spread.shape.numel() * spread.dtype.itemsize)

    def _from_all(self, spread: Spread, group: dist.ProcessGroup, flat: torch.Tensor | None) -> None:
        buffer, own = self._buffer.view(spread.dtype), spread.own_elements()
        step = buffer.numel() // spread.ranks
        for start in range(0, spread.part_numel, step):
            width = min(step, spread.part_numel - start)
            rows = buffer[: width * spread.ranks].view(spread.ranks, width)
            piece = own[start : start + width]
            rows[spread.rank, : len(piece)] = piece
            raw = rows.view(torch.uint8)
            _wait(pytorch.start_all_gather(raw.view(-1), raw[spread.rank], group), self._timeout)
            if flat is not None:
                for rank, row in enumerate(rows):
                    span = spread.span(rank)[start : start + width]
                    flat[span.start : span.stop] = row[: len(span)]

    def _from_owners(self, spread: Spread, group: dist.ProcessGroup, flat: torch.Tensor | None) -> None:
        buffer, own = self._buffer.view(spread.dtype), spread.own_elements()
        for rank in range(spread.ranks):
            for start in range(0, len(spread.span(rank)), buffer.numel()):
                span = spread.span(rank)[start : start + buffer.numel()]
                message = buffer[: len(span)]
                if rank == spread.rank:
                    message.copy_(own[start : start + len(span)])
                broadcast(message, dist.get_global_rank(group, rank), group, self._timeout)
                if flat is not None:
                    flat[span.start : span.stop] = message
