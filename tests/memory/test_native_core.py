"""csrc/segments.h, compiled with sanitizers, and its twin in Python. Neither needs a GPU here."""

import itertools
import random
import subprocess
from pathlib import Path

import pytest

from deepspeed_clean.memory import allocator, native

MIB = 2**20
PAGES = 2 * MIB, 20 * MIB
STATES = {"A": "active_allocated", "P": "active_pending_free", "F": "inactive"}


def segment(address, blocks, *, large=True, expandable=False, pool=(0, 0), device=0, stream=0):
    """As `torch.cuda.memory_snapshot()` gives one. `blocks` holds pairs of a state's letter and a size."""
    return {
        "device": device,
        "address": address,
        "total_size": sum(size for _, size in blocks),
        "allocated_size": sum(size for state, size in blocks if state == "A"),
        "active_size": sum(size for state, size in blocks if state != "F"),
        "stream": stream,
        "segment_type": "large" if large else "small",
        "segment_pool_id": pool,
        "is_expandable": expandable,
        "blocks": [{"size": size, "state": STATES[state]} for state, size in blocks],
    }


def flatten(values):
    return [n for each in values for n in (flatten(each) if isinstance(each, (list, tuple)) else [int(each)])]


def encode(snapshot, addresses):
    rows = [
        [
            *(each[key] for key in ("device", "address", "total_size", "stream", "segment_pool_id")),
            *(each["segment_type"] == "large", each["is_expandable"], len(each["blocks"])),
            *((b["size"], b["state"] == STATES["A"], b["state"] != STATES["F"]) for b in each["blocks"]),
        ]
        for each in snapshot
    ]
    return " ".join(map(str, flatten([0, PAGES, len(addresses), addresses, len(rows), rows])))


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """Runs cases through both implementations, checks that they agree, and returns the results."""
    driver = tmp_path_factory.mktemp("native") / "driver"
    checks = [
        "-Wall",
        "-Wextra",
        "-Wconversion",
        "-Werror",
        "-fsanitize=address,undefined",
        "-fno-sanitize-recover=all",
    ]
    source = Path(__file__).with_name("driver.cpp")
    subprocess.run(
        ["g++", "-std=c++17", "-D_GLIBCXX_ASSERTIONS", *checks, f"-I{native.SOURCES}", source, "-o", driver],
        check=True,
    )

    def run(*cases):
        text = "\n".join(itertools.starmap(encode, cases))
        lines = subprocess.run([driver], input=text, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
        results = [allocator.summarize(snapshot, 0, addresses, *PAGES) for snapshot, addresses in cases]
        assert [list(map(int, line.split())) for line in lines] == list(map(flatten, results))
        return results

    return run


@pytest.mark.parametrize(
    ("blocks", "options", "allocated", "active", "largest_free", "releasable"),
    [
        ("F40", {}, 0, 0, 40, 40),
        ("A2 F1022", {}, 2, 2, 1022, 0),
        ("F8 P2 F10", {}, 0, 2, 10, 20),
        ("F40", {"pool": (0, 3)}, 0, 0, 40, 0),
        ("A2 F97 A1", {"expandable": True}, 3, 3, 97, 60),
        ("F19 A2 F9 P5 F25", {"expandable": True}, 2, 7, 25, 20),
        ("A1 F6 A1", {"expandable": True, "large": False}, 2, 2, 6, 4),
    ],
)
def test_a_segments_sums(both, blocks, options, allocated, active, largest_free, releasable):
    made = segment(2**40, [(word[0], int(word[1:]) * MIB) for word in blocks.split()], **options)
    (((summary,), _),) = both(([made], []))
    assert summary[-4:] == (allocated * MIB, active * MIB, largest_free * MIB, releasable * MIB)


def test_addresses_are_joined_to_allocated_blocks_only_and_once(both):
    snapshot = [
        segment(5000, [("A", 512)], device=1),
        segment(9000, [("A", 100), ("F", 100), ("A", 300), ("P", 100)]),
        segment(1000, [("A", 700)]),
    ]
    addresses = [9499, 1000, 5000, 9100, 9500, 1001, 1700, 0]
    ((found, matches), empty) = both((snapshot, addresses), ([], addresses))
    assert [each.address for each in found] == [9000, 1000]
    assert matches == [(0, 0, 300), (1, 1, 700)]
    assert empty == ([], [])


def random_case(seed):
    rng, snapshot, addresses = random.Random(seed), [], []
    for index in rng.sample(range(64), rng.randrange(12)):
        blocks = [
            (rng.choice("AAFFP"), 512 * rng.randint(1, rng.choice([4, 4000, 100_000])))
            for _ in range(rng.randint(1, 30))
        ]
        flags = {name: rng.random() < 0.5 for name in ("large", "expandable")}
        pool, address = rng.choice([(0, 0), (0, 0), (0, 1), (2, 0)]), 2**46 + index * 2**32
        snapshot.append(
            segment(address, blocks, **flags, pool=pool, device=rng.choice([0, 0, 1]), stream=rng.getrandbits(47))
        )
        ends = list(itertools.accumulate((size for _, size in blocks), initial=address))
        addresses += [rng.choice(ends) + rng.choice([0, 0, -1, 1]) for _ in range(rng.randrange(20))]
    return snapshot, addresses


def test_the_two_agree_on_random_snapshots(both):
    results = both(*map(random_case, range(300)))
    assert sum(len(matches) for _, matches in results) > 1000
