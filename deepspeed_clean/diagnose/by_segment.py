"""`segments()`: the CUDA caching allocator's segments, and who owns their blocks."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from .. import heap
from .._compat import anatomy, pytorch
from ..engine import registry
from ..engine.inventory import Entry, Inventory, describe
from ..errors import DeepSpeedCleanError, OptionError
from ..memory import allocator
from ..memory import native as loader
from ..memory.allocator import BlockMatch, Summary
from ..reports import Owner, Segment, SegmentsReport

# A smaller tensor lies in the small pool, where it can strand no more than 2 MiB.
_SMALLEST_NAMED = 2**20


def segments(device: int | None = None, *, owners: bool = True, native: bool | None = None) -> SegmentsReport:
    """Describe the caching allocator's segments on one GPU. It starts no device and runs no collective.

    Args:
        device: The GPU's index. By default, the current one.
        owners: Name the tensors in each segment, which takes a search of the heap.
        native: True insists on the C++ helper, and False does without it. By default it is used if it can be built.
    """
    if not isinstance(owners, bool) or not (native is None or isinstance(native, bool)):
        raise OptionError(
            f"owners must be True or False, and native one of these or None, not {owners!r}, {native!r}."
        )
    if device is not None and (type(device) is not int or not 0 <= device < max(torch.cuda.device_count(), 1)):
        raise OptionError(f"device must be the index of one of the {torch.cuda.device_count()} GPUs, not {device!r}.")
    if not torch.cuda.is_initialized():
        reason = "this process has not used the GPU yet" if torch.cuda.is_available() else "there is no CUDA device"
        return SegmentsReport(path="none", reason=reason)
    device = torch.cuda.current_device() if device is None else device
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        return _totals_alone(device, backend)

    helper = "native=False was passed" if native is False else loader.helper(build=True)
    why_not = helper if isinstance(helper, str) else None
    if native and why_not:
        raise DeepSpeedCleanError(f"native=True was passed, but {why_not}.")
    entries = _entries() if owners else []
    summaries, matches = allocator.read(helper, device, [entry.address for entry in entries])
    reserved = sum(each.size for each in summaries)
    allocated, releasable = sum(each.allocated for each in summaries), sum(each.releasable for each in summaries)
    return SegmentsReport(
        path="python" if why_not else "native",
        reason=why_not,
        device=device,
        reserved=reserved,
        allocated=allocated,
        releasable=releasable,
        stranded=reserved - allocated - releasable,
        outside=_outside(device, reserved),
        segments=describe_segments(summaries, matches, entries),
    )


def _outside(device: int, reserved: int) -> int:
    free, total = torch.cuda.mem_get_info(device)
    return max(total - free - reserved, 0)


def _totals_alone(device: int, backend: str) -> SegmentsReport:
    reserved = allocated = 0
    if backend == "cudaMallocAsync":  # A plugged-in allocator keeps no statistics at all.
        reserved, allocated = torch.cuda.memory_reserved(device), torch.cuda.memory_allocated(device)
    reason = f"the {backend} allocator does not tell its segments"
    outside = _outside(device, reserved)
    return SegmentsReport(
        path="totals", reason=reason, device=device, reserved=reserved, allocated=allocated, outside=outside
    )


def _entries() -> list[Entry]:
    """Return every engine's and every model's storages on a GPU, and other large tensors that Python can see."""
    found = heap.instances(nn.Module, torch.Tensor)
    modules = [each for each in found if issubclass(type(each), nn.Module)]
    modules = [module for module in modules if not issubclass(type(module), anatomy.ENGINE_CLASSES)]
    inventory = Inventory(modules, registry.among(found))
    for each in found:
        if issubclass(type(each), torch.Tensor) and pytorch.has_storage_of(each, _SMALLEST_NAMED):
            inventory.add(describe(each), each)
    return [entry for entry in inventory.entries.values() if entry.place == "device"]


def describe_segments(
    summaries: list[Summary], matches: list[BlockMatch], entries: list[Entry]
) -> tuple[Segment, ...]:
    owned = defaultdict(list)
    for index, segment, size in sorted(matches, key=lambda match: -match[2]):
        owned[segment].append(Owner(role=entries[index].role, name=entries[index].name, nbytes=size))

    def described(index: int, each: Summary) -> Segment:
        fields: dict[str, Any] = each._asdict() | {"pool": "large" if each.large else "small"}
        fields["private_pool"] = each.private_pool if any(each.private_pool) else None
        return Segment(**fields, free=each.size - each.active, owners=tuple(owned[index]))

    return tuple(described(index, each) for index, each in enumerate(summaries))
