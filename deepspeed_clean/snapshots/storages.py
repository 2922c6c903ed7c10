"""The saved bytes of a storage. The storage is not kept alive: it is made again if the engine has dropped it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from .._compat import HOST, storages
from ..memory import capacity, copying, host_buffer, pages
from ..memory.copying import Pair


class View(NamedTuple):
    """Where a tensor lies in its storage."""

    dtype: torch.dtype
    offset: int
    shape: torch.Size
    stride: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "View":
        return cls(tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())

    def span(self) -> tuple[int, int]:
        """Return the offsets of the view's first byte, and of the one after its last."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return self.offset * self.dtype.itemsize, (self.offset + last + 1) * self.dtype.itemsize

    def on(self, storage: torch.UntypedStorage) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self[1:])


class SavedStorage:
    """The part of a storage that the engine's tensors view. The rest may be someone else's."""

    def __init__(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        self.reference, self.device, self.size = storages.WeakRef(storage), storage.device, storage.nbytes()
        self._is_pinned = tensor.is_cpu and tensor.is_pinned()
        self._views: set[View] = set()
        self._pieces: list[View] = []
        self._copies: list[torch.Tensor] = []

    def include(self, view: View) -> None:
        if view.shape.numel() and view.span()[1] <= self.size:  # A storage may have been resized to nothing.
            self._views.add(view)

    def spans(self) -> list[tuple[int, int]]:
        merged: list[tuple[int, int]] = []
        for start, end in sorted(view.span() for view in self._views):
            if merged and start <= merged[-1][1]:
                merged[-1] = merged[-1][0], max(merged[-1][1], end)
            else:
                merged.append((start, end))
        return merged

    def to_fill(self, storage: torch.UntypedStorage, copies: Iterator[torch.Tensor]) -> list[Pair]:
        self._pieces = [View(torch.uint8, start, torch.Size([end - start]), (1,)) for start, end in self.spans()]
        self._copies = [next(copies) for _ in self._pieces]
        return list(zip(self._copies, (piece.on(storage) for piece in self._pieces), strict=True))

    def allocate(self) -> torch.UntypedStorage:
        """Return a new storage of zeros. What was not saved is scratch space, or padding."""
        return torch.zeros(
            self.size, dtype=torch.uint8, device=self.device, pin_memory=self._is_pinned
        ).untyped_storage()

    def to_write(self, storage: torch.UntypedStorage) -> list[Pair]:
        self.reference = storages.WeakRef(storage)
        if pages.is_read_only(storage):  # So it cannot have changed.
            return []
        return list(zip((piece.on(storage) for piece in self._pieces), self._copies, strict=True))


def sizes(saved: Iterable[SavedStorage], to_host: bool) -> list[tuple[torch.device, int]]:
    """Return the place and the bytes of each copy. What is on the host stays there."""
    return [(HOST if to_host else each.device, end - start) for each in saved for start, end in each.spans()]


def fill(pairs: Sequence[tuple[SavedStorage, torch.UntypedStorage]], to_host: bool) -> None:
    """Copy the storages. What leaves a GPU goes into one host buffer, from which it returns at the link's speed."""
    leaving = [saved for saved, _ in pairs if to_host and saved.device.type == "cuda"]
    slots = iter(host_buffer.allocate_slots([size for _, size in sizes(leaving, to_host)]))
    others = sizes((saved for saved, _ in pairs if not (to_host and saved.device.type == "cuda")), to_host)
    rest = (torch.empty(size, dtype=torch.uint8, device=place) for place, size in others)
    is_leaving = set(leaving).__contains__
    copying.copy(
        pair for saved, storage in pairs for pair in saved.to_fill(storage, slots if is_leaving(saved) else rest)
    )


def check_room(wanted: Iterable[tuple[torch.device, int]]) -> None:
    needed = Counter[torch.device]()
    for place, size in wanted:
        needed[place] += size
    capacity.require("The snapshot", capacity.demand(needed))
