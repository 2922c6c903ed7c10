"""Each planted cause of growth gets its verdict within 60 steps, and healthy runs get none."""

import collections
import ctypes
import gc
import mmap
import os
import random
import tempfile
from unittest import mock

import psutil
import pytest
import torch

import deepspeed_clean
from deepspeed_clean.diagnose import walk
from deepspeed_clean.watching.evidence import holders
from deepspeed_clean.watching.judging import investigation

from rig.measure import MIB
from rig.planted import Cycle, block, fixed, train, varying, watched
from rig.ranks import HAS_GPU
from rig.setups import over
from rig.training import Setup, batch

WIDE = {"width": 128}
ZERO3 = Setup(3, zero={"stage3_param_persistence_threshold": 0})


def malloc(nbytes):
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    return ctypes.memset(libc.malloc(nbytes), 1, nbytes)


@over(Setup(0), Setup(2), Setup(3))
@pytest.mark.sample(1)
def test_a_list_of_activations_is_named(ranks, setup):
    run = setup.start(**WIDE)
    activations = []
    run.model.norm.register_forward_hook(lambda module, inputs, output: activations.append(output.detach()))

    report, warnings = watched(run.engine)

    assert (report.verdict, report.phase, len(report.findings)) == ("live-tensors", "forward", 1)
    assert report.holder == "<local activations of test_a_list_of_activations_is_named()>"
    assert report.bytes_per_step == activations[0].nbytes
    assert len(warnings) == 1 and report.holder in warnings[0]


def test_a_leak_is_found_among_batches_of_varying_size(ranks):
    run = Setup(2).start(**WIDE)
    activations = []
    run.model.norm.register_forward_hook(lambda module, inputs, output: activations.append(output.detach()))
    report, _ = watched(run.engine, size=varying)
    assert report.verdict == "live-tensors" and "activations" in report.holder


@over(Setup(0), Setup(2), Setup(3))
def test_a_sum_of_undetached_losses(ranks, setup):
    engine = setup.start().engine
    total = 0
    with pytest.warns(deepspeed_clean.DeepSpeedCleanWarning, match="detach"), deepspeed_clean.watch(engine) as watch:
        for number in range(60):
            loss = engine(batch(number))
            engine.backward(loss)
            engine.step()
            total = total + loss
    report = watch.report()
    assert (report.verdict, report.phase) == ("live-tensors", "forward")
    assert report.holder == "<local total of test_a_sum_of_undetached_losses()>"


def test_a_list_of_undetached_losses(ranks):
    losses = []
    report, _ = watched(Setup(2).start().engine, after_forward=losses.append)
    assert report.verdict == "live-tensors" and "detach" in report.advice
    assert report.holder == "<local losses of test_a_list_of_undetached_losses()>"


@pytest.mark.parametrize("phase", ["backward", "step", "between steps", "checkpoint"])
def test_the_phase_is_where_the_tensors_are_made(ranks, phase, tmp_path):
    run, kept = Setup(2, optimizer="client").start(), {}

    def leak(*_):
        kept[f"entry {len(kept)}"] = block()

    after_step = None
    if phase == "backward":
        run.model.gain.register_hook(leak)
    elif phase == "step":
        run.client.register_step_post_hook(leak)
    elif phase == "checkpoint":
        run.model.register_state_dict_pre_hook(leak)
        after_step = lambda number: number % 2 or run.engine.save_checkpoint(tmp_path, "only")  # noqa: E731
    else:
        after_step = leak

    report, _ = watched(run.engine, after_step=after_step)

    assert (report.verdict, report.phase) == ("live-tensors", phase)
    assert report.holder == "<local kept of test_the_phase_is_where_the_tensors_are_made()>"
    assert report.bytes_per_step == pytest.approx(len(kept) * MIB / 60, rel=0.05)


def test_two_leaks_are_two_findings_and_the_larger_is_the_verdict(ranks):
    small = []
    gc.disable()
    report, warnings = watched(
        Setup(2).start().engine, after_step=lambda _: (small.append(block()), Cycle(block(3 * MIB)))
    )
    found = [(each.verdict, each.bytes_per_step) for each in report.findings]
    assert found == [("garbage-cycles", 3 * MIB), ("live-tensors", MIB)]
    assert report.verdict == "garbage-cycles" and len(warnings) == 1


def test_a_tensor_that_grows_by_concatenation(ranks):
    state = {"all": block()}
    report, _ = watched(
        Setup(2).start().engine, after_step=lambda _: state.update(all=torch.cat([state["all"], block()]))
    )
    # On a GPU each larger block also leaves the last one in the cache.
    (finding,) = [each for each in report.findings if each.verdict != "fragmentation"]
    assert finding.verdict == "live-tensors" and finding.holder.endswith("()>['all']")
    assert finding.bytes_per_step == pytest.approx(MIB, rel=0.05)


def test_an_occasional_leak_is_found_in_a_longer_run(ranks):
    kept = []
    report, _ = watched(Setup(2).start().engine, 400, after_step=lambda number: number % 20 or kept.append(block()))
    assert report.verdict == "live-tensors" and "kept" in report.holder


@over(Setup(2), Setup(3))
def test_cycles_with_the_collector_off(ranks, setup):
    engine = setup.start().engine
    gc.disable()
    report, _ = watched(engine, after_step=lambda _: Cycle(block()))
    assert (report.verdict, report.phase) == ("garbage-cycles", "between steps")
    assert report.bytes_per_step == pytest.approx(MIB, rel=0.05)
    assert "Cycle" in report.holder and report.actions == () and not gc.isenabled()


def test_a_search_that_does_not_finish_says_so(ranks):
    walk.MOST_OBJECTS, kept = 10, [[[[]]]]
    report, _ = watched(Setup(2).start().engine, 40, after_step=lambda _: kept[0][0][0].append(block()))
    assert report.holder.startswith("garbage that gc.collect() frees, or something that the search")


def test_the_steps_left_are_those_that_fit(ranks):
    kept = []
    report, _ = watched(Setup(2).start().engine, 40, after_step=lambda _: kept.append(block(4 * MIB)))
    free = torch.cuda.mem_get_info()[0] if HAS_GPU else psutil.virtual_memory().available
    assert 0 < report.steps_left <= 1.3 * free / (4 * MIB)


def test_parameters_of_a_second_model_that_are_gathered_one_by_one(ranks):
    engine = ZERO3.start().engine
    reference = Setup(3, optimizer="none", zero=ZERO3.zero).start(width=128, depth=60)
    layers = reference.model.layers

    report, _ = watched(engine, after_step=lambda number: layers[number].weight.all_gather())

    assert (report.verdict, report.phase) == ("gathered-parameters", "between steps")
    assert report.bytes_per_step == layers[0].weight.nbytes
    assert report.holder.startswith("layers.")


def test_a_parameter_that_is_gathered_after_each_step(ranks):
    run = ZERO3.start(**WIDE)
    report, _ = watched(run.engine, after_step=lambda _: run.model.frozen.weight.all_gather())
    assert (report.verdict, report.holder) == ("gathered-parameters", "frozen.weight")


@pytest.mark.parametrize("kind", ["bytes", "floats"])
def test_python_objects_on_the_heap(ranks, kind):
    log = []
    item = {"bytes": lambda: bytes(MIB), "floats": lambda: list(map(float, range(50_000)))}[kind]
    report, _ = watched(Setup(2).start().engine, after_step=lambda _: log.append(item()))
    assert (report.verdict, report.phase) == ("host-heap", "between steps")
    assert report.holder == "<local log of test_python_objects_on_the_heap()>"


def test_native_code_that_leaks(ranks):
    report, _ = watched(Setup(2).start().engine, after_step=lambda _: malloc(MIB))
    assert (report.verdict, report.phase, report.holder) == ("host-heap", "between steps", None)
    assert report.bytes_per_step == pytest.approx(MIB, rel=0.1)


def test_a_cache_with_an_entry_for_each_shape_gets_only_a_note(ranks):
    report, warnings = watched(Setup(2).start().engine, size=lambda n: 200 - n, after_step=lambda _: malloc(MIB))
    assert (report.verdict, warnings) == ("steady", []) and "each new shape" in report.notes[0]


@pytest.mark.parametrize("has_added_up", [False, True])
def test_usual_growth_among_new_shapes_pauses_training_only_once_it_has_added_up(ranks, has_added_up):
    log = []
    if has_added_up:
        investigation._WORTH_A_SEARCH = MIB
    with mock.patch.object(holders, "container_lengths", wraps=holders.container_lengths) as search:
        engine = Setup(2).start().engine
        report, _ = watched(engine, size=lambda n: 200 - n, after_step=lambda _: log.append(bytes(400 * 1024)))
    assert search.called == has_added_up == ("local log" in str(report.holder))


def test_a_mapped_file_fills_the_page_cache(ranks):
    with tempfile.TemporaryFile() as file:
        file.write(os.urandom(MIB) * 120)
        data = mmap.mmap(file.fileno(), 120 * MIB, prot=mmap.PROT_READ)
        report, warnings = watched(
            Setup(2).start().engine, after_step=lambda number: data[2 * number * MIB : 2 * (number + 1) * MIB : 4096]
        )
    assert (report.verdict, report.phase, report.steps_left) == ("page-cache", "between steps", None)
    assert warnings == []


@pytest.mark.gpu
def test_pinned_blocks_of_ever_new_sizes(ranks):
    def stage(number):
        if number % 4 == 0:
            torch.empty(MIB << min(number // 4, 8), dtype=torch.uint8, pin_memory=True)

    report, _ = watched(Setup(2).start().engine, after_step=stage)
    assert (report.verdict, report.phase, len(report.findings)) == ("pinned-cache", "between steps", 1)


@pytest.mark.gpu
def test_gpu_memory_that_no_python_object_holds(ranks):
    report, _ = watched(Setup(2).start().engine, after_step=lambda _: torch.cuda.caching_allocator_alloc(MIB))
    assert (report.verdict, report.holder, report.bytes_per_step) == ("live-tensors", None, MIB)
    assert "C++" in report.advice


ACCUMULATING = {"gradient_accumulation_steps": 2}


@pytest.mark.parametrize("size", [fixed, varying])
@over(
    Setup(0),
    Setup(1),
    Setup(2, extra=ACCUMULATING),
    Setup(2, offload="optimizer"),
    Setup(3, extra=ACCUMULATING),
    Setup(3, offload="both", zero_init=True),
)
@pytest.mark.sample(2)
def test_a_healthy_run_is_steady(ranks, setup, size):
    run = setup.start(checkpointed=setup.stage == 3)
    latest, scalars = {}, []
    run.model.head.register_forward_hook(lambda module, inputs, output: latest.update(logits=output.float()))

    report, warnings = watched(
        run.engine, 70, size=size, remedy=True, after_forward=lambda x: scalars.append(x.detach())
    )

    assert (report.verdict, report.steps, report.actions, warnings) == ("steady", 70, (), [])
    assert all(note.startswith(("Too few steps to judge: memory rose", "The heap is slow")) for note in report.notes)


def test_batches_that_grow_through_the_run_are_no_leak(ranks):
    run, latest = Setup(2).start(), {}
    run.model.head.register_forward_hook(lambda module, inputs, output: latest.update(logits=output.repeat(1, 20)))
    assert watched(run.engine, size=lambda number: 100 * (number + 1))[0].verdict in ("steady", "fragmentation")


def test_jumps_and_full_queues_are_steady(ranks):
    once, queue = [], collections.deque(maxlen=12)

    def after_step(number):
        queue.append(block(varying(number) * 10_000))
        if number in (15, 45):
            once.append(block(50 * MIB))

    report, warnings = watched(Setup(2).start().engine, 100, after_step=after_step)
    assert (report.verdict, warnings) == ("steady", [])


def test_growth_that_ends_is_steady_again(ranks):
    engine, queue = Setup(2).start().engine, collections.deque(maxlen=45)
    with pytest.warns(deepspeed_clean.DeepSpeedCleanWarning), deepspeed_clean.watch(engine) as watch:
        train(engine, 45, after_step=lambda _: queue.append(block()))
        assert watch.report().verdict == "live-tensors"
        train(engine, 40, after_step=lambda _: queue.append(block()))
    assert watch.report().verdict == "steady"
    assert "queue" in watch.report().notes[0]


def fragmented_heap():
    """As a data set leaves it when it is shuffled and filtered."""
    documents = [bytes(600 + number % 400) for number in range(400_000)]
    random.Random(0).shuffle(documents)
    return documents[::2]


@pytest.mark.parametrize("verdict", ["live-tensors", "host-heap"])
@pytest.mark.sample(1)
def test_a_leak_on_a_fragmented_heap(ranks, verdict):
    make = {"live-tensors": lambda: torch.ones(2**12), "host-heap": lambda: bytearray(MIB)}[verdict]
    engine, _documents, history = Setup(2).trained(depth=1).engine, fragmented_heap(), []
    report, _ = watched(engine, 300, size=lambda _: 4, after_step=lambda _: history.append(make()))
    assert report.verdict == verdict and "history" in report.holder


def test_steady_says_when_it_has_not_seen_enough(ranks):
    engine, history = Setup(2).trained().engine, []
    for steps, doubt in ((5, "growth takes about 30"), (20, "memory rose lately")):
        report, _ = watched(engine, steps, after_step=lambda _: history.append(block()))
        assert report.verdict == "steady" and doubt in report.notes[-1]
