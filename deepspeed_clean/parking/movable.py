"""Which of an engine's storages can move, and where each must come back to."""

import bisect
from collections.abc import Mapping
from typing import Any

import torch

from .._compat import HOST, cuda_allocator, storages
from ..diagnose.owners import Owned
from ..errors import OptionError
from ..memory import caches, host_buffer, parked
from ..memory.parked import Home


class Homes:
    """The CUDA allocator's segments at one moment."""

    def __init__(self) -> None:
        is_known = torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "native"
        self._segments = sorted(cuda_allocator.snapshot() if is_known else [], key=lambda each: each["address"])
        self._starts = [segment["address"] for segment in self._segments]

    @property
    def has_private_pools(self) -> bool:
        return any(map(caches.is_private, self._segments))

    def _segment_at(self, address: int) -> Mapping[str, Any] | None:
        index = bisect.bisect(self._starts, address) - 1
        is_inside = index >= 0 and address < self._starts[index] + self._segments[index]["total_size"]
        return self._segments[index] if is_inside else None

    def of(self, owned: Owned) -> Home | None:
        """None for memory that PyTorch did not allocate, or has lent to NumPy: something else has its address."""
        storage = owned.storage
        if (slot := parked.slot_of(storage)) is not None:
            return slot.home
        if storage.device.type not in ("cpu", "cuda"):
            raise OptionError(f"Sleep needs a CUDA device or a CPU, and {owned.name} is on {storage.device}.")
        is_received = storage.device != HOST and not storage.resizable() and cuda_allocator.has_shared_memory()
        if is_received or storages.was_sent_to_another_process(storage):
            raise OptionError(f"The memory of {owned.name} is shared with another process, so it cannot move.")
        if not (storage.resizable() or host_buffer.owns(storage.data_ptr())):
            return None
        if storage.device == HOST:
            return Home(owned.role, HOST, None, parked.bytes_in(storage).is_pinned())
        if (segment := self._segment_at(storage.data_ptr())) is not None and caches.is_private(segment):
            raise OptionError(f"The memory of {owned.name} belongs to a captured CUDA graph or a MemPool.")
        return Home(owned.role, storage.device, None if segment is None else segment["stream"], False)
