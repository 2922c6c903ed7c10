"""`segments()`, held to `torch.cuda.memory_snapshot()` and to what `empty_cache()` really returns."""

import os
import random
import subprocess
import sys

import pytest
import torch

import deepspeed_clean
from deepspeed_clean import DeepSpeedCleanError, OptionError, memory_report, segments

from rig.measure import MIB
from rig.ranks import HAS_GPU
from rig.setups import over
from rig.training import Setup


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")
def test_without_a_gpu_it_is_empty_and_says_why():
    report = segments()
    assert (report.path, report.segments, report.reserved) == ("none", (), 0)
    assert str(report) == "No segments: there is no CUDA device."


@pytest.mark.parametrize("options", [{"device": -1}, {"device": "cuda"}, {"device": 99}, {"native": 1}, {"owners": 0}])
def test_bad_arguments(options):
    with pytest.raises(OptionError):
        segments(**options)


def empty(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, device="cuda")


def churn(rng, live, streams):
    """Allocate and free at random. Some of the freed blocks wait for another stream."""
    for _ in range(300):
        with torch.cuda.stream(rng.choice(streams)):
            live.append(empty(int(2 ** rng.uniform(5, 26.5))))
    rng.shuffle(live)
    for tensor in live[-5:]:
        tensor.record_stream(rng.choice(streams))
    del live[len(live) // 3 :]


def as_the_snapshot_has_it():
    return [
        {
            "address": each["address"],
            "size": each["total_size"],
            "stream": each["stream"],
            "pool": each["segment_type"],
            "private_pool": tuple(each["segment_pool_id"]) if any(each["segment_pool_id"]) else None,
            "expandable": each["is_expandable"],
            "allocated": each["allocated_size"],
            "active": each["active_size"],
            "free": sum(free := [block["size"] for block in each["blocks"] if block["state"] == "inactive"]),
            "largest_free": max(free, default=0),
        }
        for each in torch.cuda.memory_snapshot()
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("expandable", [False, True], ids=["fixed", "expandable"])
def test_both_paths_agree_exactly_with_the_snapshot(ranks, expandable):
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{expandable}")
    streams, live = [torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()], []
    for seed in range(10):
        churn(random.Random(seed), live, streams)

        native, python = segments(native=True), segments(native=False)

        assert (native.path, python.path) == ("native", "python")
        assert native.segments == python.segments
        assert [
            each.model_dump(exclude={"releasable", "owners"}) for each in native.segments
        ] == as_the_snapshot_has_it()
        assert (native.reserved, native.allocated) == (torch.cuda.memory_reserved(), torch.cuda.memory_allocated())
        assert len({each.stream for each in native.segments}) == 3
        assert any(each.expandable for each in native.segments) == expandable
        assert sum(len(each.owners) for each in native.segments) == sum(tensor.nbytes >= MIB for tensor in live)


@pytest.mark.gpu
@pytest.mark.parametrize("expandable", [False, True], ids=["fixed", "expandable"])
def test_releasable_is_what_emptying_the_cache_returns(ranks, expandable):
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{expandable}")
    streams, live = [torch.cuda.current_stream(), torch.cuda.Stream()], []
    for seed in range(10):
        churn(random.Random(seed), live, streams)
        report = segments(owners=False)
        torch.cuda.empty_cache()
        returned, predicted = report.reserved - torch.cuda.memory_reserved(), report.releasable
        assert returned == predicted > 0


@pytest.mark.gpu
def test_a_small_tensor_that_strands_a_large_segment_is_named(ranks):
    torch.cuda.empty_cache()
    empty(2**30)
    model = torch.nn.ModuleDict({"head": torch.nn.Linear(1024, 512, bias=False, device="cuda")})

    report = segments()

    assert "1,022.0 MiB of a 1.0 GiB segment is stranded by head.weight (weights, 2.0 MiB)" in str(report), model
    assert report.outside > 100 * MIB  # The CUDA context.


@pytest.mark.gpu
def test_a_private_pool_is_told_apart(ranks):
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        empty(64 * MIB)
    for native in (True, False):
        (found,) = [each for each in segments(native=native).segments if each.private_pool]
        assert (found.private_pool, found.releasable) == (tuple(pool.id), 0)


@pytest.mark.gpu
@over(Setup(2), Setup(3))
def test_owners_have_the_roles_of_the_memory_report(ranks, setup):
    run = setup.trained(width=1000)
    owners = [owner for each in segments().segments for owner in each.owners]
    for role, places in memory_report(run.engine).places.items():
        found = sum(owner.nbytes for owner in owners if owner.role == role)
        assert role == "other" or found == pytest.approx(places["device"], abs=6 * MIB), role
    assert any(owner.name.startswith("exp_avg of gain and") for owner in owners), [owner.name for owner in owners]


@pytest.mark.gpu
def test_a_survivor_is_listed_with_what_it_strands(ranks):
    run = Setup(2).trained()
    empty(2**30)
    kept = next(iter(run.engine.basic_optimizer.state.values()))["extra"] = empty(300 * MIB)
    (survivor,) = deepspeed_clean.release(run.engine, weights="cpu").survivors
    assert "local kept" in survivor.holder
    assert survivor.stranded == pytest.approx(2**30 - kept.nbytes, abs=8 * MIB)


@pytest.mark.gpu
def test_without_a_compiler_pytorch_gives_the_same(ranks, tmp_path):
    os.environ.update(TORCH_EXTENSIONS_DIR=str(tmp_path), CXX="no-such-compiler")
    kept = empty(MIB)
    report = segments()
    assert (report.path, report.allocated) == ("python", torch.cuda.memory_allocated()), kept
    assert "did not build" in report.reason
    with pytest.raises(DeepSpeedCleanError, match="did not build"):
        segments(native=True)


@pytest.mark.gpu
def test_cuda_malloc_async_gives_its_totals():
    program = "import torch, deepspeed_clean as dc; kept = torch.ones(2**20, device='cuda'); print(dc.segments())"
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert "totals: the cudaMallocAsync allocator" in done.stdout, done.stderr
    assert "4.0 MiB" in done.stdout
