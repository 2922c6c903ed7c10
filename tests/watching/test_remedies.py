"""`remedy=True` cures what it has found and nothing else, and leaves the results as they were."""

import ctypes
import gc
import sys
import types

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing import reductions

import deepspeed_clean
from deepspeed_clean.watching import remedies

from rig import measure
from rig.measure import MIB
from rig.planted import Cycle, block, train, watched
from rig.setups import one_and_two_ranks, two_ranks
from rig.training import Setup, weights

NO_PERSISTENCE = {"stage3_param_persistence_threshold": 0}


def done(report):
    return " / ".join(action.what for action in report.actions)


@pytest.mark.parametrize("lasts_a_step", [False, True])
@pytest.mark.sample(1)
def test_cycles_are_collected_and_the_collector_stays_off(ranks, lasts_a_step):
    engine, latest = Setup(2).start().engine, []
    train(engine, 2)
    gc.disable()

    def litter(number):
        latest[:] = [Cycle(block(4 * MIB))][:lasts_a_step]

    def growth(remedy):
        gc.collect()
        start = measure.live()
        report, _ = watched(engine, 70, remedy=remedy, after_step=litter)
        return (measure.live() - start) / MIB, report

    assert growth(False)[0] > 270
    grown, report = growth(True)
    assert grown < 50 and not gc.isenabled()
    assert (report.verdict, report.findings[0].cured, report.steps_left) == ("garbage-cycles", True, None)
    assert "collected" in done(report)


def test_live_tensors_are_left_alone(ranks):
    kept = []
    report, _ = watched(Setup(2).start().engine, remedy=True, after_step=lambda _: kept.append(block()))
    assert (report.verdict, report.actions, report.findings[0].cured) == ("live-tensors", (), False)
    assert [int(tensor.sum()) for tensor in kept] == [MIB] * 60


def with_reference():
    engine = Setup(3, zero=NO_PERSISTENCE).start().engine
    return engine, Setup(3, optimizer="none", zero=NO_PERSISTENCE).start(width=128, depth=20)


def whole(layers):
    return [number for number, layer in enumerate(layers) if layer.weight.numel()]


@one_and_two_ranks
def test_parameters_left_gathered_are_partitioned(ranks):
    engine, reference = with_reference()
    layers, expected, loss = reference.model.layers, weights(reference.model), reference.train(1)

    report, _ = watched(engine, 20, remedy=True, after_step=lambda number: layers[number].weight.all_gather())

    assert whole(layers) == [19]
    assert (report.verdict, report.findings[0].cured) == ("gathered-parameters", True)
    reference.steps = 0
    assert reference.train(1) == loss
    assert all(torch.equal(weight, expected[name]) for name, weight in weights(reference.model).items())


@one_and_two_ranks
def test_an_edit_on_any_rank_and_an_open_block_keep_a_parameter_gathered(ranks):
    engine, reference = with_reference()
    layers = reference.model.layers

    def gather(number):
        layers[number + 1].weight.all_gather()
        if number == 0 and dist.get_rank() == 0:
            layers[1].weight.data[0, 0] = 7

    with deepspeed.zero.GatheredParameters(layers[0].weight):
        report, _ = watched(engine, 14, remedy=True, after_step=gather)
        assert whole(layers) == [0, 1, 14]
    assert (layers[1].weight[0, 0] == 7) == (dist.get_rank() == 0)
    assert not report.findings[0].cured and "stay gathered" in report.notes[0]


@two_ranks
def test_a_remedy_on_one_rank_alone_hangs_nobody(ranks):
    remedies._SECONDS = 0.5
    engine, reference = with_reference()
    layers, is_first = reference.model.layers, dist.get_rank() == 0

    report, _ = watched(engine, 14, remedy=is_first, after_step=lambda number: layers[number].weight.all_gather())

    assert whole(layers) == list(range(14)) and report.actions == ()
    assert ("not every rank" in " ".join(report.notes)) == is_first
    assert reference.train(1)[0] > 0


def test_free_pages_between_blocks_are_returned(ranks):
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    libc.mallopt(-3, 32 * MIB)  # M_MMAP_THRESHOLD
    engine = Setup(2).start().engine

    def strand(number):
        address = ctypes.memset(reserved[number], 1, 4 * MIB)
        libc.free(address)

    def growth(remedy):
        reserved[:] = [libc.malloc(4 * MIB) for _ in range(140)][::2]  # Untouched pages are not resident.
        start = measure.trimmed_rss()
        report, _ = watched(engine, 70, remedy=remedy, after_step=strand)
        return (measure.rss() - start) / MIB, report

    reserved = []
    assert growth(False)[0] > 200
    grown, report = growth(True)
    assert grown < 80 and report.verdict == "host-heap" and "free pages" in done(report)


def staircase(engine, remedy, steps=40):
    """Batches that grow: the worst case for the cache. Returns peak reserved over peak allocated, and the losses."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with deepspeed_clean.watch(engine, remedy=remedy) as watch:
        losses = train(engine, steps, size=lambda number: 20_000 + 2_000 * number)
    return torch.cuda.max_memory_reserved() / torch.cuda.max_memory_allocated(), losses, watch.report()


def settings():
    return torch.cuda.memory._snapshot()["allocator_settings"]


@pytest.mark.gpu
def test_fragmentation_is_found_and_cured_with_the_same_losses(ranks):
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch._C._accelerator_setAllocatorSettings("garbage_collection_threshold:0.9")
    before = settings()
    run = Setup(2).start(width=512)
    ratio, losses, report = staircase(run.engine, False)
    assert ratio > 2 and (report.verdict, report.actions) == ("fragmentation", ())
    deepspeed_clean.release(run.engine, weights="discard")

    run, during = Setup(2).start(width=512), []
    run.model.register_forward_hook(lambda *_: during.append(settings()))
    ratio, cured_losses, report = staircase(run.engine, True)

    assert ratio < 1.3 and cured_losses == losses
    assert report.verdict == "fragmentation" and "switched on expandable segments" in done(report)
    assert during[-1]["expandable_segments"]
    assert during[-1]["garbage_collection_threshold"] == before["garbage_collection_threshold"] > 0
    assert settings() == before


@pytest.mark.gpu
@pytest.mark.parametrize("obstacle", ["settings", "shared", "MemPool", "vllm"])
def test_the_cache_is_released_where_expandable_segments_are_unsafe(ranks, obstacle):
    engine = Setup(2).start(width=512).engine
    if obstacle == "settings":
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    elif obstacle == "shared":
        reductions.reduce_tensor(kept := block())
    elif obstacle == "MemPool":
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
            kept = block(), pool  # noqa: F841
    else:
        sys.modules["vllm"] = types.ModuleType("vllm")

    ratio, _, report = staircase(engine, True)

    assert ratio < 1.6 and "switched on" not in done(report) and obstacle in done(report)
    assert not any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


@pytest.mark.gpu
def test_large_batches_of_one_size_get_no_remedy(ranks):
    report, _ = watched(Setup(2).start(width=512).engine, 30, size=lambda _: 60_000, remedy=True)
    assert (report.verdict, report.actions) == ("steady", ())
