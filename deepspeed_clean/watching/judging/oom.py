"""Explaining an out-of-memory error, which may come before any investigation has ended."""

from collections import deque
from itertools import pairwise

from ...reports import Finding, format_bytes
from ..evidence import holders, storages
from ..evidence.sampling import Device, Sample
from .causes import Cause, Kind
from .comparison import KIB, MIB

_STEPS = 4
_SMALLEST_STORAGE = 64 * KIB


class LastSteps:
    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._used: deque[int] = deque(maxlen=_STEPS)

    def see(self, sample: Sample) -> None:
        self._used.append(sample.allocated if self._on_gpu else sample.anonymous)

    def causes(self) -> list[Cause]:
        """If each of these steps added about as much, the holder of the most large tensors."""
        gains = [later - earlier for earlier, later in pairwise(self._used)]
        if len(self._used) < _STEPS or min(gains) < max(MIB, max(gains) / 4):
            return []
        others = storages.without(storages.take(), storages.training_state()).items()
        large = {
            key: e for key, e in others if (e.place == "device") == self._on_gpu and e.nbytes >= _SMALLEST_STORAGE
        }
        groups = holders.for_storages(large)
        main = max(groups, key=lambda source: len(groups[source]), default=None)
        if main is None or len(groups[main]) < _STEPS or storages.size(groups[main]) < sum(gains):
            return []
        return [Cause(Kind.GARBAGE if main.is_garbage else Kind.TENSORS, min(gains), self._on_gpu, holder=main.path)]

    def explain(self, findings: list[Finding], device: Device) -> list[str]:
        lines = list(map(str, findings))
        if device.reserved:
            lines.insert(
                0, f"{format_bytes(device.allocated)} is allocated, of {format_bytes(device.reserved)} reserved."
            )
        if findings:
            return lines
        if len(self._used) < _STEPS:
            return [*lines, "That is too soon to tell whether anything grows."]
        return [*lines, "Nothing was growing, so this step needs more than there is: try a smaller batch."]
