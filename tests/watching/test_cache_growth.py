"""When the GPU allocator's counters count as fragmentation, which needs no GPU to judge."""

import pytest

from deepspeed_clean.watching.evidence.sampling import Device
from deepspeed_clean.watching.judging.growth import CacheGrowth

from rig.measure import MIB


@pytest.mark.parametrize(
    ("reserved", "expected"),
    [
        ([1000, 1000, 1000], []),
        ([1000, 1600, 1600], []),
        ([1000, 1050, 1100], []),
        ([1000, 1300, 1600], [("fragmentation", 600 * MIB, "backward")]),
    ],
    ids=["level", "one jump", "small rises", "two large rises"],
)
def test_reserved_memory_must_climb_twice_and_far_above_the_peak(reserved, expected):
    growth = CacheGrowth()
    for step, mib in enumerate(reserved, 1):
        growth.see(device := Device(500 * MIB, 1000 * MIB, mib * MIB), "backward", step)
    assert [(cause.verdict, cause.nbytes, cause.phase) for cause in growth.causes(device, step)] == expected
