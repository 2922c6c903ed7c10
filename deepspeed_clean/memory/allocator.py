"""Reading the CUDA caching allocator's segments, natively or through PyTorch's snapshot."""

import os
import re
from collections.abc import Sequence
from types import ModuleType

from .._compat import cuda_allocator
from . import summaries
from .summaries import Match, Summary

_MIB = 2**20


def page_sizes() -> tuple[int, int]:
    """The units in which the small and the large pool's expandable segments map memory."""
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    large = re.search(r"large_segment_size_mb\s*:\s*(\d+)", settings)
    return 2 * _MIB, (int(large[1]) if large else 20) * _MIB


def read(helper: ModuleType | str | None, device: int, addresses: Sequence[int]) -> tuple[list[Summary], list[Match]]:
    """One device's segments, and the allocated block that each of the addresses lies in."""
    if not isinstance(helper, ModuleType):
        return summaries.summarize(cuda_allocator.snapshot(), device, addresses, *page_sizes())
    rows, matches = helper.summarize(device, addresses, *page_sizes())
    return list(map(Summary._make, rows)), matches
