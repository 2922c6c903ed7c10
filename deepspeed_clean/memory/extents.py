"""Ranges of GPU addresses that stay reserved, while device memory, host memory or nothing takes turns behind them.

An extent begins as a segment of PyTorch's allocator, or a part of one. It is ours while it sleeps. When it wakes it is
lent to the allocator, which counts it and frees it like any other segment.
"""

import functools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from .._compat import HOST, cuda_allocator, storages
from . import caches, capacity, copying, driver, host_buffer, layout, native
from .layout import Span

Waits = Sequence[Callable[[], object]]  # One for each chunk, which ends when that chunk has been copied.

SWITCH = "DEEPSPEED_CLEAN_KEEP_ADDRESSES"
_BETWEEN_CHECKS = 2**30


def are_wanted() -> bool:
    return os.environ.get(SWITCH) != "0"


def obstacle(device: torch.device) -> str | None:
    """Return why this GPU's memory cannot move and keep its addresses, if it cannot."""
    if torch.cuda.get_allocator_backend() != "native":
        return "the allocator is not PyTorch's own"
    return driver.obstacle(device) if cuda_allocator.HAS_CUSTOM_POOLS else "PyTorch is older than 2.8"


class Memory:
    """Device or host memory in chunks. It has addresses of its own, where it is filled before an extent gets it."""

    def __init__(self, nbytes: int, device: torch.device, *, on_host: bool) -> None:
        self.span, self.device, self._on_host = driver.reserve(nbytes), device, on_host
        self.handles: dict[Span, object] = {}
        self._finalizer = _when_dropped(self, device, partial(_release, self.span, self.handles))
        if on_host:
            _pinned.add(self)

    def __len__(self) -> int:
        return self.span.nbytes

    def take(self, chunk: Span) -> None:
        self.handles[chunk] = driver.create(chunk.nbytes, self.device, on_host=self._on_host)
        driver.map_at(chunk, self.handles[chunk], self.device)

    def hand_over(self) -> None:
        """Leave the memory to the extent that has mapped it. Nothing may still be using it here."""
        self._finalizer.detach()
        _release(self.span, self.handles)


Backing = Memory | torch.Tensor  # The tensor reads a file.

resident: set[int] = set()  # Extents whose addresses could not be reserved. They have ordinary memory, which stays.
_pinned = weakref.WeakSet[Memory]()


def pinned_bytes() -> int:
    return sum(map(len, list(_pinned)))


def on_host(wanted: Sequence["Extent"]) -> Iterator[Memory]:
    """Yield pinned memory for each extent, as soon as it is ready. The driver pins for one thread at a time."""
    rest = checked = sum(extent.span.nbytes for extent in wanted)
    for extent in wanted:
        memory = Memory(extent.span.nbytes, extent.device, on_host=True)
        for chunk in layout.chunks(memory.span):
            if rest <= checked:  # Running out would kill the process, and other ranks take theirs meanwhile.
                capacity.require("The rest of a sleep", capacity.demand({HOST: rest}, others="nothing"))
                checked = rest - _BETWEEN_CHECKS
            memory.take(chunk)
            rest -= chunk.nbytes
        yield memory


def in_copying_order(extents: Iterable["Extent"]) -> list["Extent"]:
    """Put the small ones between large ones. They take longer to map than to copy, and the link stays busy so."""
    ordered = sorted(extents, key=lambda each: each.span.nbytes)
    return ordered[-1:] + ordered[:-1]


class Extent:
    backing: Backing  # Where its bytes are while it sleeps.

    def __init__(self, span: Span, device: torch.device, stream: int, is_small: bool) -> None:
        self.span, self.device, self.stream, self.is_small = span, device, stream, is_small
        self._finalizer: weakref.finalize[..., object] | None = None

    @property
    def is_resident(self) -> bool:
        return self.span.address in resident

    def hold(self) -> None:
        """Own the addresses, which the allocator does not. They go back to the driver when this object goes."""
        native.pool_helper().take_back(self.span.address)
        free = partial(driver.free, self.span) if self.is_resident else partial(_release, self.span, {})
        self._finalizer = _when_dropped(self, self.device, free)

    def _lend(self) -> None:
        if self._finalizer is not None:
            self._finalizer.detach()
        native.pool_helper().lend(self.span.address, self.is_resident)

    def _start_filling(self, target: Span) -> Waits:
        if isinstance(self.backing, Memory):
            return driver.start_copy(target, self.backing.span, self.device)
        copying.copy([(storages.bytes_at(*target, self.device), self.backing)])
        return ()

    def fill(self) -> None:
        """Copy the sleeping bytes into the memory that is behind the addresses now."""
        for wait in self._start_filling(self.span):
            wait()

    def start_waking(self) -> Callable[[], None]:
        """Start to fill new device memory. Returns the action that maps it, and lends the extent to the allocator."""
        if self.is_resident:
            return self._lend
        memory = Memory(self.span.nbytes, self.device, on_host=False)
        for chunk in layout.chunks(memory.span):
            memory.take(chunk)
        waits = self._start_filling(memory.span)

        def finish() -> None:
            self.back_with(memory, waits)
            self._lend()
            memory.hand_over()

        return finish

    def back_with(self, backing: Backing, waits: Waits = ()) -> None:
        """Put other memory behind the addresses, or for a file none. Each chunk follows once it has been copied."""
        for index, chunk in enumerate(layout.chunks(self.span)):
            if waits:
                waits[index]()
            if self.is_resident:
                continue
            driver.unmap(chunk)
            if isinstance(backing, Memory):
                handle = backing.handles[Span(backing.span.address + chunk.address - self.span.address, chunk.nbytes)]
                driver.map_at(chunk, handle, self.device)

    def allocate(self, blocks: Sequence[Span]) -> list[torch.UntypedStorage]:
        """Have PyTorch's allocator make these blocks, given in order, at their addresses. It touches no memory."""
        made: dict[int, torch.UntypedStorage] = {}

        def make(block: Span) -> None:
            made.pop(block.address, None)  # Its place is then the only free one.
            made[block.address] = torch.UntypedStorage(block.nbytes, device=self.device)
            if made[block.address].data_ptr() != block.address:
                raise RuntimeError("PyTorch's allocator did not put a tensor back at its address.")

        try:
            with torch.cuda.device(self.device), cuda_allocator.on_stream(self.stream, self.device):
                caches.own_pools.add((pool := torch.cuda.MemPool(_allocator())).id)
                with torch.cuda.use_mem_pool(pool):
                    native.pool_helper().offer(*self.span)
                    make(Span(self.span.address, 1 if self.is_small else self.span.nbytes))
                    for block in (*layout.tiles(self.span, blocks, is_small=self.is_small), *blocks):
                        make(block)
            return [made[block.address] for block in blocks]
        finally:
            made.clear()  # A traceback must not keep them, or the next try would make them a second time.


@functools.cache
def _allocator() -> Any:
    return cuda_allocator.custom_allocator(*native.pool_helper().callbacks())


def _when_dropped(owner: object, device: torch.device, free: Callable[[], None]) -> "weakref.finalize[..., object]":
    finalizer = weakref.finalize(owner, host_buffer.free_when_idle, free, device, os.getpid())
    finalizer.atexit = False
    return finalizer


def _release(span: Span, handles: Mapping[Span, object]) -> None:
    for chunk in layout.chunks(span):
        driver.unmap(chunk)
    for handle in handles.values():
        driver.release(handle)
    driver.unreserve(span)
