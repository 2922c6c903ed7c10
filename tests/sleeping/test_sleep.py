"""An engine that slept trains on, bit for bit, as one that stayed awake, and meanwhile its memory is free.

On a CPU only a sleep with a folder moves anything. test_gpu_addresses.py has the larger models that a GPU needs.
"""

import dataclasses
import functools
import gc
import os

import deepspeed
import pytest
import torch
from deepspeed.ops.op_builder import AsyncIOBuilder
from packaging.version import Version

import deepspeed_clean
from deepspeed_clean import asleep, sleep, wake
from deepspeed_clean._compat import storages
from deepspeed_clean.reports import saved

from rig import measure, parallel, training
from rig.leaks import LARGE, warm_up
from rig.measure import MIB
from rig.moving import assert_equal, in_files, other_weights, streamed
from rig.ranks import HAS_GPU
from rig.rolling_back import DYNAMIC, course, seeded_model, start
from rig.setups import STAGES, one_and_two_ranks, over, two_ranks
from rig.sleeping import (
    assert_sleeps,
    files_in,
    folders,
    in_memory,
    in_use,
    join_with_new_addresses,
    spoil_free_memory,
)
from rig.training import Setup, assert_weights, device
from tests.snapshots.test_exactness import OPTIMIZERS, SETUPS
from tests.teardown import test_nvme, test_quantized


@pytest.fixture(autouse=True)
def joining():
    return join_with_new_addresses


@pytest.mark.parametrize(("ranks", "setup"), SETUPS, ids=str)
@pytest.mark.sample(2)
def test_between_any_two_calls(ranks, setup):
    deepspeed_clean.patch()  # For several hpZ models.
    setup = dataclasses.replace(setup, extra=setup.extra | {"gradient_accumulation_steps": 2})
    assert_sleeps(functools.partial(start, setup))


def test_steps_that_overflow(ranks):
    setup = Setup(2, "fp16", extra={"fp16": DYNAMIC["fp16"] | {"initial_scale_power": 25}})
    assert 0 < assert_sleeps(functools.partial(start, setup), steps=14).engine.skipped_steps < 14


@over(Setup(0, "fp32", optimizer="none"), Setup(2, optimizer="none"), Setup(3, optimizer="none"))
def test_other_optimizers_with_two_groups(ranks, setup):
    def start_with(kind):
        model = seeded_model()
        trained = [param for param in model.parameters() if param.requires_grad]
        client = kind([{"params": trained[:3]}, {"params": trained[3:], "lr": 0.03}], lr=0.01)
        config = setup.config() | {"zero_allow_untested_optimizer": True}
        engine = deepspeed.initialize(model=model, optimizer=client, config=config)[0]
        return training.Run(Setup(setup.stage, setup.precision), model, engine, engine.optimizer, None, client)

    for kind in OPTIMIZERS:
        assert_sleeps(functools.partial(start_with, kind), steps=3)


def test_with_our_own_helper_as_on_an_older_pytorch(ranks):
    storages.CAN_SWAP = False
    run = assert_sleeps(functools.partial(start, Setup(3)))
    assert run.model.gain.ds_tensor.untyped_storage().resizable()


def test_nvme_offload(ranks, tmp_path):
    if Version(deepspeed.__version__) < Version("0.20") or not AsyncIOBuilder().is_compatible():
        pytest.skip("needs libaio, and a DeepSpeed that trains correctly on NVMe")
    deepspeed_clean.patch()
    setup = test_nvme.on_nvme(tmp_path)
    expected = setup.trained(**test_nvme.ON_DISK).train(2)
    run = setup.trained(**test_nvme.ON_DISK)
    with asleep(run.engine, folder=tmp_path) as report:
        assert "an engine with NVMe offload" in str(report)
    assert run.train(2) == expected


def assert_goes_on(make):
    """`make` gives an engine, and a function that trains it for one step."""
    engine, train = make()
    expected = [train().item() for _ in range(3)]
    deepspeed_clean.release(engine, weights="discard")
    engine, train = make()
    for index, loss in enumerate(expected):
        with asleep(engine, folder=folders()[index % len(folders())]) as report:
            assert report.moved["weights"]
            spoil_free_memory()
        assert train().item() == loss


@two_ranks
@pytest.mark.parametrize("kind", ["pipeline", "experts", "autotp"])
def test_split_models(ranks, kind):
    deepspeed_clean.patch()
    begin = {
        "pipeline": lambda: parallel.train_pipeline(parallel.PIPELINES[1]),
        "experts": lambda: parallel.train_mixture(2),
        "autotp": parallel.train_autotp,
    }[kind]
    assert_goes_on(lambda: torch.manual_seed(0) and begin()[::3])


@test_quantized.each_case
def test_quantized_layers(ranks, kind, stage):
    def make():
        def train():
            engine.backward(loss := engine(test_quantized.inputs()).float().square().mean())
            training.step(engine)
            return loss

        engine = test_quantized.train(test_quantized.Adapted(kind), Setup(stage))
        return engine, train

    assert_goes_on(make)


@over(*STAGES, Setup(3, offload="both", optimizer="native"), Setup(2, offload="optimizer"), Setup(3, optimizer="none"))
@pytest.mark.sample(1)
def test_the_memory_is_free_and_cycles_are_flat(ranks, setup):
    deepspeed_clean.patch()
    warm_up(setup)
    for folder in folders():
        before, heap = in_use(), measure.heap()
        run = setup.trained(**LARGE | {"depth": 12})
        run.loss, awake, levels = None, in_use(), []
        for _ in range(4):
            with asleep(run.engine, folder=folder) as report:
                assert in_use() - before < (2 if HAS_GPU else 3) * MIB
                assert torch.cuda.memory_reserved() <= 32 * MIB
                assert folder is None or in_memory() + measure.pinned() - heap < (12 if HAS_GPU else 3) * MIB
                assert report.moved_bytes > awake - before - (80 if HAS_GPU else 3) * MIB
            levels.append(measure.live())
        assert abs(levels[-1] - levels[1]) < MIB / 4 and not files_in(folder)
        deepspeed_clean.release(run.engine, weights="discard")


@pytest.mark.gpu
def test_the_host_buffer_is_exact_is_reused_and_can_be_given_up(ranks):
    run = Setup(2).trained(**LARGE)
    moved = sleep(run.engine).moved_bytes
    address, pinned = run.model.gain.data_ptr(), measure.registered()
    assert moved <= pinned <= 1.02 * moved
    wake(run.engine)
    assert deepspeed_clean.memory_report(run.engine).places["offload_buffers"]["pinned"] >= moved
    sleep(run.engine)
    assert (run.model.gain.data_ptr(), measure.registered()) == (address, pinned)
    wake(run.engine, free_buffers=True)
    assert not measure.registered()


@over(Setup(0), Setup(2), Setup(3))
def test_the_weights_can_stay_or_come_back_first(ranks, setup):
    run = setup.trained(**LARGE)
    with torch.no_grad():
        expected, size = run.engine(training.batch()).item(), measure.size_of(streamed(run.model).values())
    for folder in folders():
        report = sleep(run.engine, keep=("weights",), folder=folder)
        assert "weights" not in report.moved and report.kept["weights"] >= size and report.moved["optimizer_state"]
        for _ in range(2):
            with torch.no_grad():
                assert run.engine(training.batch()).item() == expected
            level = in_use()
            sleep(run.engine, folder=folder)
            assert level - in_use() > 0.9 * size
            wake(run.engine, only="weights")
            assert in_use() - level < MIB
        wake(run.engine)


@one_and_two_ranks
@over(Setup(1), Setup(3))
def test_weights_go_out_and_in_while_it_sleeps(ranks, setup, tmp_path):
    run = setup.trained()
    weights, masters = streamed(run.engine), streamed(run.engine, master=True)
    for number, folder in enumerate(folders()):
        with asleep(run.engine, folder=folder):
            assert not any(row["device"] for row in deepspeed_clean.memory_report(run.engine).places.values())
            assert_equal(streamed(run.engine), weights)
            assert_equal(streamed(run.engine, master=True), masters)
            deepspeed_clean.save_weights(run.engine, tmp_path / str(number))
        assert_equal(in_files(tmp_path / str(number)), weights)
        with asleep(run.engine, folder=folder):
            deepspeed_clean.load_weights(run.engine, weights := other_weights(seed=number), reset_optimizer=True)
        assert_equal(streamed(run.engine), weights)
        assert_equal(masters := streamed(run.engine, master=True), {n: t.float() for n, t in weights.items()})


@one_and_two_ranks
@over(Setup(0), Setup(2), Setup(3, offload="optimizer"), Setup(3))
def test_teardown_while_it_sleeps(ranks, setup):
    deepspeed_clean.patch()
    modes = [("device", False), ("cpu", setup.stage > 0), ("auto", False), ("sharded", False), ("discard", False)]
    for folder in folders():
        for mode, master in modes:
            run = setup.trained()
            expected = (training.masters if master else training.weights)(run.model)
            sleep(run.engine, folder=folder)
            run.engine.destroy(full=True, weights=mode, master=master)
            assert not files_in(folder) and not measure.registered()
            if mode == "sharded":
                assert_equal(training.weights(run.model), expected)
            elif mode != "discard":
                assert_weights(run.model, expected, on={"cpu": "cpu", "device": device()}.get(mode))


def test_an_engine_that_is_dropped_asleep_leaves_its_weights_and_then_no_file(ranks):
    deepspeed_clean.patch()
    for folder in folders():
        run = Setup(2).trained()
        model, expected = run.model, training.weights(run.model)
        sleep(run.engine, folder=folder)
        del run
        gc.collect()
        wake(model)
        assert_weights(model, expected, on=device())
        sleep(model, folder=folder)
        del model
        gc.collect()
        assert not files_in(folder) and not measure.registered()


def test_a_new_engine_on_a_sleeping_model(ranks):
    for folder in folders():
        first = Setup(2).trained()
        expected = training.weights(first.model)
        sleep(first.engine, folder=folder)
        second = Setup(1).start(first.model)
        assert_weights(second.model, expected)
        assert second.model.frozen.weight.untyped_storage().resizable() and second.train(1)


def test_several_engines_in_any_order_and_a_layer_that_they_share(ranks):
    def begin():
        first, second = Setup(2).model(**LARGE), Setup(0).model(seed=1, **LARGE)
        second.frozen = first.frozen
        return Setup(2).trained(first), Setup(0).trained(second)

    expected = [course(run, 2) for run in begin()]
    gc.collect()
    for folder in folders():
        first, second = begin()
        mine, shared = torch.ones(MIB, device=device()), first.model.frozen.weight.untyped_storage()
        addresses = mine.data_ptr(), shared.data_ptr(), second.model.gain.data_ptr()
        assert sleep(first.engine, folder=folder).kept["weights"] >= shared.nbytes()
        assert addresses == (mine.data_ptr(), shared.data_ptr(), second.model.gain.data_ptr())
        sleep(second.engine, folder=folder)
        assert not shared.resizable()
        wake(first.engine)
        assert shared.resizable() and course(first, 2) == expected[0]
        sleep([first.engine, second.engine], folder=folder)
        wake([second.engine, first.engine])
        assert course(second, 2) == expected[1] and mine.data_ptr() == addresses[0]


def test_watch_takes_none_of_it_for_growth(ranks):
    run = Setup(2).start(**LARGE)
    with deepspeed_clean.watch(run.engine) as watch:
        for step in range(45):
            run.train(1)
            with asleep(run.engine, folder=folders()[step >= 15 and HAS_GPU]):
                pass
    assert watch.report().verdict == "steady", watch.report()


def test_its_report_can_be_shown(ranks, tmp_path):
    report = sleep(Setup(2).trained().engine, keep="weights", folder=tmp_path / "new\x1b[2J")
    (tmp_path / "sleep.json").write_text(report.model_dump_json())
    assert saved.read(tmp_path / "sleep.json") == report
    assert "optimizer_state" in str(report) and "\x1b" not in str(report) and not os.listdir(report.folder)
