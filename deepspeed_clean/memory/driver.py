"""The CUDA driver's virtual memory: addresses, and the device or host memory behind them, are separate things."""

import contextlib
import functools
import importlib
import mmap
from collections.abc import Callable
from typing import Any

import torch

from ..errors import DoesNotFitError
from ..reports import format_bytes
from . import pages
from .layout import PAGE, REGION, Span, chunks

_MOST_TRIES = 256


@functools.cache
def _api() -> Any:
    return importlib.import_module("cuda.bindings.driver")


def _call(name: str, *args: object) -> Any:
    error, *results = getattr(_api(), name)(*args)
    if error:
        kind = MemoryError if error == _api().CUresult.CUDA_ERROR_OUT_OF_MEMORY else RuntimeError
        raise kind(f"{name} gave {error.name}")
    return results[0] if results else None


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Return why host memory cannot be put behind this GPU's addresses, if it cannot."""
    if torch.version.hip:
        return "this is not an NVIDIA GPU"
    try:
        release(create(PAGE, device, on_host=True))
    except ImportError:
        return "cuda-bindings is not installed"
    except (RuntimeError, DoesNotFitError) as error:
        return f"the driver cannot map host memory at a GPU's address ({error})"
    return None


@functools.cache
def _location(device: torch.device, on_host: bool) -> Any:
    location, kinds = _api().CUmemLocation(), _api().CUmemLocationType
    location.type, location.id = kinds.CU_MEM_LOCATION_TYPE_DEVICE, device.index
    if on_host:
        node = _call("cuDeviceGetAttribute", _api().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, device.index)
        location.type, location.id = kinds.CU_MEM_LOCATION_TYPE_HOST_NUMA, max(node, 0)
    return location


@functools.cache
def _access(device: torch.device) -> Any:
    access = _api().CUmemAccessDesc()
    access.location = _location(device, on_host=False)
    access.flags = _api().CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    return access


def create(nbytes: int, device: torch.device, *, on_host: bool) -> object:
    """Return a handle of new memory. It is free again once it has been released and is mapped nowhere."""
    properties = _api().CUmemAllocationProp()
    properties.type = _api().CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location = _location(device, on_host)
    try:
        return _call("cuMemCreate", nbytes, properties, 0)
    except MemoryError:
        place = "pinned host" if on_host else device
        raise DoesNotFitError(f"The driver has no further {format_bytes(nbytes)} of {place} memory.") from None


def release(handle: object) -> None:
    _call("cuMemRelease", handle)


def map_at(span: Span, handle: object, device: torch.device) -> None:
    """Put memory behind reserved addresses. Only the GPU gets access: the CPU's would take longer than a copy."""
    _call("cuMemMap", *span, 0, handle, 0)
    _call("cuMemSetAccess", *span, [_access(device)], 1)


def start_copy(target: Span, source: Span, device: torch.device) -> list[Callable[[], None]]:
    """Start a copy on the GPU's current stream. Returns a function for each chunk, which waits for it."""
    waits, stream = [], torch.cuda.current_stream(device)
    with torch.cuda.device(device):
        for into, out_of in zip(chunks(target), chunks(source), strict=True):
            _call("cuMemcpyAsync", into.address, *out_of, stream.cuda_stream)
            waits.append(stream.record_event().synchronize)
    return waits


def unmap(span: Span) -> None:
    """Take away the memory behind these addresses, if there is any. It does not wait for kernels."""
    _api().cuMemUnmap(*span)


def reserve(nbytes: int, hint: int = 0) -> Span:
    return Span(int(_call("cuMemAddressReserve", nbytes, 0, hint, 0)), nbytes)


def unreserve(span: Span) -> None:
    _call("cuMemAddressFree", *span)


class Addresses(contextlib.ExitStack):
    """Reserves addresses that the allocator is about to free.

    The driver maps aligned regions of addresses, and unmaps one when it is empty. To a hint it answers with the first
    room at or above it in any region, and only if there is none does it map a new region there.
    """

    def keep_region_of(self, span: Span) -> None:
        """Call it before the span is freed. A new region could not start, or might not end, where the span does."""
        if span.address % REGION:
            self.give_up(reserve(PAGE, span.address - PAGE))
        if span.end % REGION:
            self.give_up(reserve(PAGE, span.end))

    def take(self, wanted: Span) -> bool:
        """Reserve a free span, and return whether the driver gave it."""
        lead = wanted.address % REGION
        is_unmapped = not pages.advise(wanted.address, 1, mmap.MADV_NORMAL)
        if lead and is_unmapped and self.take(before := Span(wanted.address - lead, lead)):
            self.give_up(before)
        for _ in range(_MOST_TRIES):
            if (got := reserve(wanted.nbytes, wanted.address)) == wanted:
                return True
            self.give_up(got)
        return False

    def give_up(self, span: Span) -> None:
        """Free a span at the end of the block."""
        self.callback(unreserve, span)


def allocate_at(wanted: Span) -> bool:
    """Get ordinary device memory at addresses that were just freed, and return whether that worked.

    Now and then the driver does not reserve such addresses, although their region is still mapped.
    """
    with contextlib.ExitStack() as others, contextlib.suppress(MemoryError):
        for _ in range(_MOST_TRIES if wanted.nbytes <= REGION else 0):
            if (got := Span(int(_call("cuMemAlloc", wanted.nbytes)), wanted.nbytes)) == wanted:
                return True
            others.callback(free, got)
    return False


def free(span: Span) -> None:
    _call("cuMemFree", span.address)
