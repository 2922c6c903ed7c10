"""Turning the allocator's figures into a report, which needs no GPU."""

from deepspeed_clean import SegmentsReport
from deepspeed_clean.diagnose.by_segment import describe_segments
from deepspeed_clean.engine.inventory import Entry
from deepspeed_clean.memory.allocator import Summary

from rig.measure import MIB


def test_each_segment_gets_its_owners_and_names_them_for_what_it_strands():
    summaries = [
        Summary(0, 20 * MIB, 7, (0, 0), True, False, 5 * MIB, 6 * MIB, 14 * MIB, 0),
        Summary(2**30, 2 * MIB, 0, (0, 3), False, False, 0, 0, 2 * MIB, 0),
    ]
    entries = [Entry(name, "weights", "device", 0, 0, None) for name in ("bias", "weight")]

    used, private = segments = describe_segments(summaries, [(0, 0, MIB), (1, 0, 3 * MIB)], entries)

    assert (used.pool, used.private_pool, used.stream, used.free) == ("large", None, 7, 14 * MIB)
    assert (private.pool, private.private_pool, private.owners) == ("small", (0, 3), ())
    assert str(SegmentsReport(path="native", reason=None, device=0, segments=segments)).splitlines()[-2:] == [
        "15.0 MiB of a 20.0 MiB segment is stranded by weight (weights, 3.0 MiB), bias (weights, 1.0 MiB), "
        "1.0 MiB in other blocks",
        "2.0 MiB of a 2.0 MiB segment is stranded by its private pool",
    ]
