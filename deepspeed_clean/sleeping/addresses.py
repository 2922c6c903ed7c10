"""Moving a GPU's memory so that it keeps its addresses. The allocator frees only whole segments, so those move."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from .._compat import accelerator, storages
from .._compat.pytorch.cuda_allocator import RawSegment
from ..errors import OptionError
from ..memory import caches, driver, extents, layout, native, parked, parking
from ..memory.extents import Backing, Extent, Memory, Waits
from ..memory.layout import Span
from ..memory.parked import Buffer, Origin, Places, Storage
from ..memory.parking import Change
from ..reports import Role, format_bytes
from . import files

Moving = list[tuple[Storage, Origin]]
Idle = dict[Role | int, Buffer]

_WORTH_A_WARNING = 128 * 2**20
_SHARED = "it shares a segment with tensors that stay, and could not keep its address"
_EXPANDABLE = "it is in an expandable segment, whose addresses the allocator would give to other tensors"
_LOST = "Another mapping took the addresses of some tensors while they were free. Capture CUDA graphs again."


class Segment(NamedTuple):
    """A segment of the allocator, all of whose blocks move."""

    parts: list[Span]  # Its extents, and the gaps that are cut out between them.
    extents: dict[Extent, Places]
    is_reserved: bool  # It has slept before, so its addresses need not be freed and reserved.


class _Away(NamedTuple):
    """Where an extent's bytes are going."""

    backing: Backing
    waits: Waits = ()


class Plan:
    """The extents that a sleep moves."""

    def __init__(self, snapshot: Sequence[RawSegment], moving: Moving) -> None:
        """Sort GPU storages into those that can move, and those that stay."""
        self.segments: list[Segment] = []
        self.staying: dict[Storage, str] = {}
        self.has_lost_addresses = False
        self._own = {each["address"] for each in snapshot if caches.is_own(each)}
        self._asleep = parked.by_extent(storage for storage, _ in moving)
        awake = {each[0].data_ptr(): each for each in moving if parked.slot_of(each[0]) is None}
        for device in {origin.device for _, origin in awake.values()}:
            _require_support(device)
        for segment in snapshot:
            used = [block["address"] for block in segment["blocks"] if block["state"] != "inactive"]
            ours = [awake.pop(address) for address in used if address in awake]
            if segment["is_expandable"] or len(ours) < len(used):
                self.staying |= {storage: _EXPANDABLE if segment["is_expandable"] else _SHARED for storage, _ in ours}
            elif ours:
                self.segments.append(_cut(segment, ours))
        self.staying |= {storage: "PyTorch's allocator did not make it" for storage, _ in awake.values()}

    @property
    def nbytes(self) -> int:
        return sum(extent.span.nbytes for extent in (*self._awake(), *self._asleep))

    @property
    def resident_bytes(self) -> int:
        return sum(extent.span.nbytes for extent in self._awake() if extent.is_resident)

    @property
    def warnings(self) -> list[str]:
        """Return what the caller must hear of, although nobody may read the report."""
        stays = sum(storage.nbytes() for storage in self.staying)
        most_stays = (
            f"{format_bytes(stays)} stays on the GPU, since it could not keep its address; the report says why. If no "
            f"CUDA graph, and no DLPack or CuPy view, needs that address, set {extents.SWITCH}=0."
        )
        return [_LOST] * self.has_lost_addresses + [most_stays] * (stays > max(self.nbytes, _WORTH_A_WARNING))

    def _awake(self) -> list[Extent]:
        return extents.in_copying_order(extent for segment in self.segments for extent in segment.extents)

    def to_host(self, idles: Sequence[Idle], change: Change) -> None:
        """Start the copies, and plan the rest. `idles` have the memory of earlier sleeps, by an extent's address."""
        away: dict[Extent, _Away] = {}
        for idle in idles:
            for address in [key for key in idle if isinstance(key, int) and key not in self._own]:
                del idle[address]

        def start(extent: Extent, memory: Memory) -> None:
            away[extent] = _Away(memory, driver.start_copy(memory.span, extent.span, extent.device))

        for extent in (ordered := self._awake()):
            for memory in [idle.pop(extent.span.address, None) for idle in idles]:
                if isinstance(memory, Memory) and len(memory) == extent.span.nbytes and extent not in away:
                    start(extent, memory)
        new = [extent for extent in ordered if extent not in away]
        for extent, memory in zip(new, extents.on_host(new), strict=True):
            start(extent, memory)
        if away:
            change.then(partial(self._leave, away))

    def to_disk(self, folder: Path, change: Change) -> None:
        if moving := [*self._awake(), *self._asleep]:
            written = files.write(folder, [storages.bytes_at(*extent.span, extent.device) for extent in moving])
            change.then(partial(self._leave, dict(zip(moving, map(_Away, written), strict=True))))

    def _leave(self, away: Mapping[Extent, _Away]) -> None:
        """Let go of the device's memory."""
        lent = {
            extent: places for each in self.segments if each.is_reserved for extent, places in each.extents.items()
        }
        for extent in lent:
            extent.hold()
        reserved = lent | self._asleep
        for extent in (extent for extent in away if extent in reserved):
            parking.park_extent(extent, reserved[extent], away[extent].backing)
            extent.back_with(*away[extent])
        if fresh := [segment for segment in self.segments if not segment.is_reserved]:
            accelerator.synchronize()
            with driver.Addresses() as addresses:
                for segment in fresh:
                    self._take_over(segment, away, addresses)
            for extent in (extent for segment in fresh for extent in segment.extents):
                extent.back_with(extent.backing)

    def _take_over(self, segment: Segment, away: Mapping[Extent, _Away], addresses: driver.Addresses) -> None:
        """Have the allocator free a segment, and reserve its addresses at once."""
        by_span, parts = {extent.span: extent for extent in segment.extents}, segment.parts
        addresses.keep_region_of(Span(parts[0].address, parts[-1].end - parts[0].address))
        for extent, places in segment.extents.items():
            parking.park_extent(extent, places, away[extent].backing)
        accelerator.empty_cache()
        for part, is_reserved in [(part, addresses.take(part)) for part in parts]:
            if (held := by_span.get(part)) is not None:
                self._hold(held, segment.extents[held], is_reserved=is_reserved)
            elif is_reserved:
                addresses.give_up(part)

    def _hold(self, extent: Extent, places: Places, *, is_reserved: bool) -> None:
        if not is_reserved and driver.allocate_at(extent.span):
            extents.resident.add(extent.span.address)
            extent.hold()
            extent.fill()
            return
        if not is_reserved:
            self.has_lost_addresses, extent.span = True, driver.reserve(extent.span.nbytes)
            parking.park_extent(extent, places, extent.backing)
        extents.resident.discard(extent.span.address)
        extent.hold()


def _require_support(device: torch.device) -> None:
    if obstacle := extents.obstacle(device):
        raise OptionError(
            f"Sleep cannot keep the addresses of GPU memory, because {obstacle}. If no CUDA graph, and no DLPack or "
            f"CuPy view, has those of the engine's tensors, set {extents.SWITCH}=0."
        )
    native.pool_helper()


def _cut(segment: RawSegment, moving: Moving) -> Segment:
    """Sort a segment's storages, given in order, into extents."""
    whole, is_own = Span(segment["address"], segment["total_size"]), caches.is_own(segment)
    blocks = [Span(storage.data_ptr(), storage.nbytes()) for storage, _ in moving]
    parts, places = [whole] if is_own else layout.cut(whole, blocks), defaultdict[Span, Places](dict)
    for block, (storage, origin) in zip(blocks, moving, strict=True):
        part = next(part for part in parts if block.address < part.end)
        places[part][storage] = origin, block.address - part.address
    kind = moving[0][1].device, segment["stream"], segment["segment_type"] == "small"
    return Segment(parts, {Extent(part, *kind): found for part, found in places.items()}, is_own)
