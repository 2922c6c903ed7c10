"""On a GPU a sleep keeps every address. The models are large enough to have segments of their own."""

import contextlib
import dataclasses
import functools
import gc
import random
import statistics

import deepspeed
import psutil
import pytest
import torch
from torch import nn

import deepspeed_clean
from deepspeed_clean import (
    DeepSpeedCleanWarning,
    DoesNotFitError,
    OptionError,
    asleep,
    sleep,
    wake,
)
from deepspeed_clean._compat import cuda_allocator
from deepspeed_clean.memory import available, driver, extents

from rig import gpu, measure, training
from rig.measure import MIB
from rig.moving import assert_equal, streamed
from rig.setups import one_and_two_ranks, over
from rig.sleeping import assert_survives_ctrl_c, files_in, folders, spoil_free_memory
from rig.training import Setup, assert_weights, batch, device
from tests.recovery.test_random_faults import with_lora
from tests.teardown import test_fp8, test_quantized

pytestmark = pytest.mark.gpu

WIDE = {"width": 2304, "depth": 1}  # A matrix has over 10 MiB in 16 bits.


def matrices(run):
    return [getattr(each.weight, "ds_tensor", each.weight).detach() for each in (run.model.frozen, *run.model.layers)]


def is_away(run):
    (answer,) = {not tensor.untyped_storage().resizable() for tensor in matrices(run)}
    return answer


@one_and_two_ranks
@over(Setup(0, "fp32"), Setup(2, optimizer="native"))
def test_a_graph_gives_the_models_bits_during_a_sleep_and_after_further_steps(ranks, setup):
    run, tokens = setup.trained(**WIDE), batch()
    run.model.graph, output = gpu.captured(lambda: run.model.forward(tokens))  # Without DeepSpeed's timer.

    def assert_replays(expected):
        output.zero_()
        run.model.graph.replay()
        assert output.item() == expected

    for folder in folders() * 2:
        with torch.no_grad():
            expected = run.model(tokens).item()
        with asleep(run.engine, folder=folder):
            assert is_away(run) and spoil_free_memory()
            if folder is None:
                assert_replays(expected)
        assert_replays(expected)
        run.train(1)


def test_a_captured_step_of_a_capturable_optimizer_goes_on(ranks):
    def losses(pause):
        model, setup = Setup(0, "fp32").model(**WIDE), Setup(0, "fp32", optimizer="none")
        client = torch.optim.Adam([param for param in model.parameters() if param.requires_grad], capturable=True)
        engine = deepspeed.initialize(model=model, optimizer=client, config=setup.config())[0]
        model(batch()).backward()
        graph, found = gpu.captured(client.step)[0], []
        for _ in range(3):
            with pause(engine) as report:
                assert report is engine or report.moved["optimizer_state"] > 40 * MIB
            graph.replay()
            found.append(model(batch()).item())
        return found

    assert len(set(expected := losses(contextlib.nullcontext))) == 3 and losses(asleep) == expected


@over(Setup(0, "fp32"), Setup(2, "fp32"), Setup(3, "fp32"))
def test_views_from_before_and_during_a_sleep_stay_the_weights(ranks, setup):
    cupy, run = pytest.importorskip("cupy"), setup.trained(**WIDE)
    weight = matrices(run)[1].view(-1)
    part = weight.untyped_storage()[4 * weight.storage_offset() :]
    views = [cupy.from_dlpack(weight), cupy.asarray(weight), weight.new_empty(0).set_(part)[: len(weight)]]

    def assert_same(expected):
        spoil_free_memory()
        assert all(torch.as_tensor(view, device=device()).cpu().equal(expected) for view in (weight, *views))

    for options in ({}, {"folder": folders()[1]}, {"keep": "weights"}, {}):
        expected = weight.cpu()
        sleep(run.engine, **options)
        if "folder" not in options:
            views.append(cupy.from_dlpack(weight))
            views[0] += 1
            assert_same(expected := expected + 1)
        wake(run.engine, only="weights")
        assert_same(expected)
        wake(run.engine)
        run.train(1)
        assert_same(weight.cpu())


def assert_goes_on(make, at_least):
    """`make` gives an engine, and a function that trains it and pauses between forward and backward."""
    engine, train = make()
    expected = [train(lambda: None) for _ in range(4)]
    deepspeed_clean.release(engine, weights="discard")
    engine, train = make()

    def pause(folder):
        with asleep(engine, folder=folder) as report:
            assert "Another mapping" not in str(report) and spoil_free_memory()
        return report

    for loss, folder in zip(expected, folders() * 2, strict=True):
        assert train(functools.partial(pause, folder)) == loss
        assert (report := pause(folder)).moved_bytes > at_least, report


def trainer_of(engine, compute):
    def train(midway):
        loss = compute()
        midway()
        engine.backward(loss)
        training.step(engine)
        return loss.item()

    return engine, train


@one_and_two_ranks
@pytest.mark.parametrize("has_lora", [False, True])
@over(Setup(0), Setup(2, optimizer="native"), Setup(3), Setup(2, offload="optimizer", optimizer="native"))
def test_training_goes_on_bit_for_bit(ranks, setup, has_lora):
    deepspeed_clean.patch()
    setup = dataclasses.replace(setup, extra={"gradient_accumulation_steps": 2})

    def make():
        model = setup.model(width=3400, depth=2)
        engine = setup.start(with_lora(model) if has_lora else model).engine
        return trainer_of(engine, lambda: engine(batch()))

    assert_goes_on(make, 20 * MIB)


@one_and_two_ranks
@pytest.mark.parametrize(("kind", "stage"), [("4-bit in bf16", 3), ("4-bit in uint8", 2), ("FP8", 2)])
def test_quantized_and_fp8_layers(ranks, kind, stage):
    test_quantized.WIDTH = 7168

    def make():
        if kind == "FP8":
            test_fp8.allow_torchao()
            engine, inputs = test_fp8.start(test_fp8.SETUPS[-1], width=3200), test_fp8.inputs
        else:
            engine, inputs = test_quantized.train(test_quantized.Adapted(kind), Setup(stage)), test_quantized.inputs
        return trainer_of(engine, lambda: engine(inputs()).float().square().mean())

    assert_goes_on(make, 10 * MIB)


def test_pinned_buffers_keep_their_addresses_in_a_folder_and_are_pinned_again(ranks):
    deepspeed_clean.patch()
    setup = Setup(3, offload="both", optimizer="native")
    expected, run = setup.trained(**WIDE).train(2), setup.trained(**WIDE)
    gc.collect()
    shard = matrices(run)[1]
    view, values, registered = torch.from_dlpack(shard.__dlpack__()), shard.clone(), measure.registered()
    with asleep(run.engine, folder=folders()[1]) as report:
        assert view.equal(values) and not shard.is_pinned() and measure.registered() < registered, report
    assert shard.is_pinned() and shard.data_ptr() == view.data_ptr() and view.equal(values)
    assert run.train(2) == expected and view.equal(shard)


@over(Setup(0), Setup(2), Setup(3))
def test_the_driver_gets_the_memory_and_every_counter_is_true_afterwards(ranks, setup):
    def levels():
        return measure.settled() and (gpu.in_driver(), psutil.Process().memory_info().vms)

    with asleep((run := setup.trained(**WIDE)).engine):
        deepspeed_clean.release(run.engine, weights="discard")
    del run
    bare, run = levels(), setup.trained(width=4096, depth=4)
    awake, allocated, report = levels(), torch.cuda.memory_allocated(), deepspeed_clean.memory_report(run.engine)
    seen = []
    for _ in range(12):
        with asleep(run.engine) as slept:
            assert awake[0] - gpu.in_driver() > 0.99 * allocated and slept.in_driver == gpu.in_driver()
            assert torch.cuda.memory_reserved() < 8 * MIB
        seen.append(levels())
        assert abs(torch.cuda.memory_allocated() - allocated) < 4 * MIB
    assert seen[-1][0] == seen[3][0] and seen[-1][1] - seen[3][1] < 100 * MIB
    assert seen[-1][0] <= awake[0] + 8 * MIB
    after = deepspeed_clean.memory_report(run.engine).places
    assert all(after[role]["device"] == row["device"] for role, row in report.places.items())
    segments = deepspeed_clean.segments(native=False)
    assert segments.reserved == torch.cuda.memory_reserved() and not any(s.private_pool for s in segments.segments)
    assert sum(owner.nbytes for each in segments.segments for owner in each.owners) > 0.99 * allocated

    wake(run.engine, free_buffers=True)
    assert after["offload_buffers"]["pinned"] > 0.99 * allocated
    assert not deepspeed_clean.memory_report(run.engine).places.get("offload_buffers", {}).get("pinned")
    deepspeed_clean.release(run.engine, weights="cpu")
    assert levels()[0] <= bare[0] + 24 * MIB


@pytest.mark.parametrize("way", ["free_buffers", "teardown", "teardown asleep"])
def test_the_host_gets_back_what_the_driver_has_pinned(ranks, way):
    """The kernel counts this memory for no process, so the reading is the machine's, which others change too."""

    def available():
        measure.settled()
        return psutil.virtual_memory().available

    def returned():
        engine = Setup(0).trained().engine
        engine.module.register_buffer("table", torch.ones(size, dtype=torch.uint8, device=device()))
        sleep(engine)
        if way != "teardown asleep":
            wake(engine)
        before = available()
        if way == "free_buffers":
            wake(engine, free_buffers=True)
        else:
            deepspeed_clean.release(engine, weights="device")
        return available() - before

    size = 4096 * MIB
    assert statistics.median(returned() for _ in range(3)) > 0.75 * size


def with_tables(*sizes):
    model = nn.Module()
    for index, size in enumerate(sizes):
        model.register_buffer(f"table{index}", torch.randint(255, (size,), dtype=torch.uint8, device=device()))
    return model


def contents(model):
    return [(each.data_ptr(), each.untyped_storage().nbytes(), each.sum().item()) for each in model.buffers()]


@pytest.mark.parametrize("settings", ["", "max_split_size_mb:64,roundup_power2_divisions:4"])
def test_random_layouts_come_back_to_their_addresses(ranks, settings):
    cuda_allocator.apply_settings(settings)
    draw, mine, moved = random.Random(0), [], 0
    for _ in range(20):
        for _ in range(2):  # The tables are cut from these.
            torch.empty(draw.randint(20, 700) * MIB, dtype=torch.uint8, device=device())
        model = with_tables(*(int(2 ** draw.uniform(4, 28)) for _ in range(40)))
        for name in draw.sample(list(model._buffers), 15):
            mine += [model._buffers.pop(name)] * (draw.random() < 0.1)
        for _ in range(3):
            expected = contents(model)
            with asleep(model) as report:
                moved += report.moved_bytes
                assert "Another mapping" not in str(report)
                assert contents(model) == expected
                model._buffers.popitem()  # One is freed asleep.
                expected.pop()
            assert contents(model) == expected
    assert cuda_allocator.settings_text() == settings and moved > 2000 * MIB


def test_a_segment_with_someone_elses_tensor_stays_and_the_report_says_so(ranks):
    torch.empty(400 * MIB, dtype=torch.uint8, device=device())
    model, mine = with_tables(100 * MIB, 500 * MIB), torch.ones(MIB, device=device())
    with asleep(model) as report:
        assert (report.kept, report.moved) == ({"weights": 100 * MIB}, {"weights": 500 * MIB})
        assert "100.0 MiB stays: it shares a segment" in str(report) and mine.all()
    del mine
    with asleep(model) as report:
        assert report.moved_bytes == 600 * MIB and report.after.pinned < 650 * MIB


def test_what_was_made_in_expandable_segments_stays_unless_addresses_may_change(ranks, monkeypatch):
    model = with_tables(70 * MIB, 3 * MIB + 5)
    cuda_allocator.apply_settings("expandable_segments:True")
    model.register_buffer("late", torch.ones(200 * MIB, dtype=torch.uint8, device=device()))
    expected = contents(model)
    for _ in range(2):
        with pytest.warns(DeepSpeedCleanWarning, match="KEEP_ADDRESSES"), asleep(model) as report:
            assert report.moved_bytes > 73 * MIB and "200.0 MiB stays: it is in an expandable segment" in str(report)
            assert spoil_free_memory() and contents(model) == expected
        assert contents(model) == expected and cuda_allocator.is_expandable()
    monkeypatch.setenv(extents.SWITCH, "0")
    with asleep(model) as report:
        assert not report.kept
    assert [each[1:] for each in contents(model)] == [each[1:] for each in expected]


def test_what_is_freed_asleep_or_after_a_wake_goes_back_to_the_driver(ranks):
    with asleep(with_tables(MIB)):
        pass
    model = with_tables(*[300 * MIB] * 3)
    level = measure.settled() and gpu.in_driver()
    with asleep(model):
        del model.table0
    del model.table1
    assert 596 * MIB < level - (measure.settled() and gpu.in_driver()) < 604 * MIB and not extents.pinned_bytes()


def test_addresses_that_are_taken_meanwhile_lose_no_values(ranks, monkeypatch):
    reserve, model = driver.reserve, with_tables(64 * MIB)
    ((address, *expected),) = contents(model)

    def reserve_too_late(nbytes, hint=0):
        got = reserve(nbytes, hint)
        return reserve(nbytes) if got.address == address else got

    monkeypatch.setattr(driver, "reserve", reserve_too_late)
    with pytest.warns(DeepSpeedCleanWarning, match="Capture CUDA graphs again"), asleep(model):
        assert [*contents(model)[0][1:]] == expected
    assert [*contents(model)[0][1:]] == expected and model.table0.data_ptr() != address


def test_a_segment_whose_addresses_the_driver_will_not_reserve_stays_there(ranks, monkeypatch):
    model = with_tables(3 * MIB, 5 * MIB)
    expected = contents(model)
    monkeypatch.setattr(driver.Addresses, "take", lambda *_: False)
    for folder in folders() * 2:
        with asleep(model, folder=folder) as report:
            assert report.notes == ("20.0 MiB stays: the driver would not reserve its addresses.",)
            assert spoil_free_memory() and (folder or contents(model) == expected)
        assert contents(model) == expected
    level = measure.settled() and gpu.in_driver()
    del model
    assert level - (measure.settled(), gpu.in_driver())[1] >= 20 * MIB


def test_a_driver_that_cannot_do_it_is_named_before_anything_moves(ranks, monkeypatch):
    run = Setup(2).trained(**WIDE)
    monkeypatch.setattr(cuda_allocator, "HAS_CUSTOM_POOLS", False)
    with pytest.raises(OptionError, match=r"older than 2\.8.*KEEP_ADDRESSES=0.*Nothing was changed"):
        sleep(run.engine)
    assert not is_away(run) and run.train(1)


@over(Setup(0), Setup(3))
def test_weights_calls_and_teardown_while_it_sleeps(ranks, setup):
    deepspeed_clean.patch()
    for folder in folders():
        for mode in ("device", "cpu", "discard"):
            run = setup.trained(**WIDE)
            expected = training.weights(run.model)
            sleep(run.engine)
            sleep(run.engine, folder=folder)
            if mode == "device":
                assert_equal(streamed(run.engine)["frozen.weight"], expected["frozen.weight"])
                deepspeed_clean.load_weights(
                    run.engine, expected := {n: -t for n, t in expected.items()}, strict=False
                )
            run.engine.destroy(full=True, weights=mode)
            if mode != "discard":
                assert_weights(run.model, expected, on=device() if mode == "device" else mode)
                assert all(param.untyped_storage().resizable() for param in run.model.parameters())
            assert not files_in(folder) and not extents.pinned_bytes()


def test_a_layer_that_two_engines_share_goes_with_the_second(ranks):
    first, second = Setup(2).model(**WIDE), Setup(0).model(seed=1, **WIDE)
    second.frozen = first.frozen
    runs = Setup(2).trained(first), Setup(0).trained(second)
    shared = first.frozen.weight.untyped_storage()
    address, expected = shared.data_ptr(), first.frozen.weight.cpu()
    for run, is_there in zip(runs, (True, False), strict=True):
        assert sleep(run.engine).moved_bytes and shared.resizable() == is_there
    for run in runs:
        wake(run.engine)
        assert run.train(1) and shared.data_ptr() == address and first.frozen.weight.cpu().equal(expected)


@one_and_two_ranks
@pytest.mark.parametrize("is_foreseen", [True, False])
def test_a_full_device_leaves_it_asleep_and_a_sleeping_pool_leaves_it_room(ranks, is_foreseen):
    expected, run = Setup(2).trained(**WIDE).train(2), Setup(2).trained(**WIDE)
    sleep(run.engine)
    level, counted = torch.cuda.memory_reserved(), gpu.in_driver()
    torch.cuda.set_per_process_memory_fraction((level + 50 * MIB) / torch.cuda.mem_get_info()[1])
    if not is_foreseen:
        available.on_device = lambda _: 2**40
    with pytest.raises(DoesNotFitError, match="Nothing was changed") as held:
        wake(run.engine)
    assert held.tb and is_away(run) and torch.cuda.memory_reserved() <= level and gpu.in_driver() <= counted
    torch.cuda.set_per_process_memory_fraction(1.0)
    gpu.add_unmapped_pool(torch.cuda.mem_get_info()[1])
    wake(run.engine)
    assert run.train(2) == expected


@one_and_two_ranks
@pytest.mark.parametrize("folder", [0, 1])
def test_ctrl_c_at_any_point(ranks, folder):
    expected, draw = Setup(2).trained(**WIDE).train(2), random.Random(0)
    measure.settled()
    run = Setup(2).trained(**WIDE)
    addresses = [tensor.data_ptr() for tensor in matrices(run)]
    assert_survives_ctrl_c(run, folders()[folder], is_away, draw, rounds=8 if folder else 60)
    assert [tensor.data_ptr() for tensor in matrices(run)] == addresses and run.train(2) == expected
