"""A snapshot frees its memory, touches only the engine's, and bears refusals, interrupts and ranks that differ."""

import contextlib
import copy
import gc
import pickle
import weakref

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch import nn

import deepspeed_clean
from deepspeed_clean import DestroyedError, DoesNotFitError, OptionError, RankError, snapshot
from deepspeed_clean.memory import available
from deepspeed_clean.snapshots import image

from rig import faults, measure, training
from rig.features import need_module
from rig.leaks import LARGE, left_beyond, warm_up
from rig.moving import assert_equal, streamed
from rig.ranks import from_all
from rig.rolling_back import course, start
from rig.setups import over, two_ranks, zero2_and_zero3
from rig.training import Setup, device
from tests.teardown.test_nvme import ON_DISK, AsyncIOBuilder, on_nvme

ACCUMULATING = {"gradient_accumulation_steps": 2}


@over(Setup(0, "fp32", extra=ACCUMULATING), Setup(2, extra=ACCUMULATING), Setup(3, extra=ACCUMULATING))
def test_it_takes_the_bytes_that_it_says_and_holds_nothing_that_the_engine_drops(ranks, setup):
    run = setup.trained(steps=4, **LARGE)
    snapshot(run.engine).restore()
    at_rest = measure.settled()
    run.train(1)  # The gradients that it now has go with the next step.
    gc.disable()
    point = snapshot(run.engine)
    for _ in range(10):
        point.restore()
        run.steps = 5
        run.train(1)
    assert abs(measure.uncached() - at_rest - point.nbytes) < measure.MIB
    assert 14 < point.nbytes / sum(getattr(p, "ds_numel", p.numel()) for p in run.model.parameters()) + 2 < 20
    del point
    assert measure.uncached() - at_rest < measure.MIB


@zero2_and_zero3
@pytest.mark.parametrize("mode", ["auto", "discard"])
def test_a_teardown_frees_it(ranks, stage, mode):
    snapshot(Setup(stage).trained().engine)
    before = warm_up(Setup(stage))
    run = Setup(stage).trained(**LARGE)
    point = snapshot(run.engine)
    report = deepspeed_clean.release(run.engine, weights=mode)
    assert left_beyond(before, run.model.parameters()) < 1 and not report.survivors
    with pytest.raises(DestroyedError, match="has been destroyed"):
        point.restore()
    assert "ended" in repr(point)


@zero2_and_zero3
def test_it_does_not_keep_its_engine_alive(ranks, stage):
    deepspeed_clean.patch()
    snapshot(Setup(stage).trained().engine)
    before = warm_up(Setup(stage))
    run = Setup(stage).trained(**LARGE)
    point, model = snapshot(run.engine), weakref.ref(run.model)
    del run
    gc.collect()
    assert model() is None and measure.settled() - before < measure.MIB
    with pytest.raises(DestroyedError, match="collected"):
        point.restore()


def test_it_cannot_write_into_the_model_of_a_newer_engine(ranks):
    deepspeed_clean.patch()
    run = Setup(2).trained()
    point = snapshot(run.engine)
    Setup(2).trained(run.model)
    with pytest.raises(DestroyedError, match="newer"):
        point.restore()


def test_what_is_the_callers_stays(ranks):
    model, table = Setup(0).model(), torch.arange(200.0, device=device())
    model.shift, model.history = table[:65], []
    run = Setup(0, "fp32", extra=ACCUMULATING).trained(model, steps=3)
    gradient, moment = model.gain.grad, run.engine.optimizer.state[model.gain]["exp_avg"]
    point, saved, calls = snapshot(run.engine), gradient.clone(), []
    run.train(1)
    assert model.gain.grad is None
    gradient.fill_(5)
    table.neg_()
    own = torch.full_like(model.norm.bias, 7)
    model.norm.bias.data = own
    (history := model.history).append("kept")
    run.engine.optimizer.register_step_post_hook(lambda *_: calls.append(None))

    point.restore()

    assert model.gain.grad.equal(saved) and run.engine.optimizer.state[model.gain]["exp_avg"] is moment
    run.train(1)
    assert gradient == 5 and (own == 7).all() and (history, model.history) == (["kept"], []) and calls
    assert table[64] == 64 and table[65] == -65


def test_the_rates_that_a_scheduler_has_handed_out_stay(ranks):
    run = Setup(2).trained()
    point, rates, copies = snapshot(run.engine), [], []
    for steps in (1, 2, 3, 1, 2, 3):
        run.train(steps)
        rates.append(run.scheduler.get_last_lr())
        copies.append(list(rates[-1]))
        point.restore()
    assert rates == copies and copies[0] != copies[1]


def test_an_optimizers_own_objects_arrays_and_generators(ranks):
    class Walker(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.01})
            self.generator, self.counts = torch.Generator().manual_seed(1), torch.zeros(1).numpy().copy()

        def step(self, closure=None):
            self.counts += 1
            for param in self.param_groups[0]["params"]:
                helper = self.state[param].setdefault("helper", type("Helper", (), {})())
                helper.drift = getattr(helper, "drift", 0) + torch.rand((), generator=self.generator)
                param.data += 0.01 * helper.drift * self.counts.item()

    model = Setup(0).model()
    config = Setup(0, "fp32", optimizer="none").config()
    engine = deepspeed.initialize(model=model, optimizer=Walker(model.parameters()), config=config)[0]
    run = training.Run(Setup(0, "fp32"), model, engine, None, None, None)
    run.train(1)
    point, expected = snapshot(engine), course(run, 3)
    point.restore()
    run.steps = 1
    assert course(run, 3) == expected


@zero2_and_zero3
def test_the_buckets_are_not_copied(ranks, stage):
    run = Setup(stage, zero={"reduce_bucket_size": 10**7}, extra=ACCUMULATING).trained(steps=3)
    assert snapshot(run.engine).nbytes < measure.MIB


def test_refusals_name_their_cause_and_change_nothing(ranks):
    run, alone = Setup(3).trained(), Setup(3).start().train(4)
    point = snapshot(run.engine)
    for call in (point.restore, lambda: snapshot(run.engine)):
        with deepspeed.zero.GatheredParameters([run.model.embed.weight]), pytest.raises(OptionError, match="block"):
            call()
    run.model.extra = nn.Linear(2, 2)
    with pytest.raises(OptionError, match="'extra' has been added"):
        point.restore()
    del run.model.extra
    for options in ({"device": "cuda"}, {"device": None}, {"trainable_only": 1}, {"timeout": 0}):
        with pytest.raises(OptionError, match=next(iter(options))):
            snapshot(run.engine, **options)
    for thing, cause in ((nn.Linear(2, 2), "no running DeepSpeed engine"), (None, "Expected a DeepSpeed engine")):
        with pytest.raises(OptionError, match=cause):
            snapshot(thing)
    for duplicate in (copy.copy, pickle.dumps):
        with pytest.raises(OptionError, match="save_checkpoint"):
            duplicate(point)
    assert run.train(2) == alone[2:]
    with run.model.gain.register_hook(lambda _: point.restore()), pytest.raises(OptionError, match="backward"):
        run.train(1)


def test_a_restore_without_room_for_the_state_that_was_dropped_changes_nothing(ranks):
    run = Setup(2).start()
    first = snapshot(run.engine)
    losses, later = run.train(2), snapshot(run.engine)
    first.restore()
    available.host_limits = lambda *_: {"host memory": 0}
    available.on_device = lambda device: 0
    with pytest.raises(DoesNotFitError, match="Nothing was changed"):
        later.restore()
    run.steps = 0
    assert run.train(2) == losses


def test_a_watch_takes_going_back_for_no_growth(ranks):
    run = Setup(3).trained(**LARGE)
    point = snapshot(run.engine)
    with deepspeed_clean.watch(run.engine) as watch:
        for _ in range(20):
            run.train(2)
            point.restore()
    assert "over 40 steps on rank 0: steady" in str(watch.report())


def test_state_on_nvme_is_refused(ranks, tmp_path):
    need_module("deepspeed.utils.pin_memory")  # Older releases cannot pin their swap buffers on a CPU.
    if not AsyncIOBuilder().is_compatible():
        pytest.skip("needs libaio and its headers")
    with pytest.raises(OptionError, match="NVMe"):
        snapshot(on_nvme(tmp_path).start(**ON_DISK).engine)


@two_ranks
def test_ranks_that_differ_all_raise_and_train_on(ranks):
    alone, run = Setup(3).start().train(4), Setup(3).trained(steps=1)
    points, is_first = [snapshot(run.engine), snapshot(run.engine)], dist.get_rank() == 0
    run.train(1)
    with pytest.raises(RankError, match="different snapshots"):
        points[is_first].restore()
    with faults.within(1), pytest.raises(RankError, match="did not join") if is_first else contextlib.nullcontext():
        is_first and points[0].restore(timeout=1)
    from_all()
    with pytest.raises(RankError, match="different calls"):
        snapshot(run.engine, trainable_only=is_first)
    available.host_limits = lambda *_: {"host memory": 2**40 * is_first}
    with pytest.raises(RankError if is_first else DoesNotFitError, match="The snapshot needs"):
        snapshot(run.engine)
    assert run.train(2) == alone[2:]


@two_ranks
@zero2_and_zero3
def test_wherever_a_rank_is_interrupted_all_go_back_or_none(ranks, stage):
    run = Setup(stage).trained(steps=0, depth=1)
    old, points = streamed(run.engine, master=True), [snapshot(run.engine)]
    run.train(2)
    new, outcomes = streamed(run.engine, master=True), set()
    points.append(snapshot(run.engine))
    with faults.at_event(0, None) as places:
        points[0].restore()
    count = min(from_all(len(places)))
    for number in range(count // 10, count, count // 25):
        points[1].restore()
        fault = faults.at_event(number * (dist.get_rank() == 1), faults.raising(KeyboardInterrupt))
        with contextlib.suppress(KeyboardInterrupt, RankError), fault:
            points[0].restore(timeout=3)
        outcomes.add(is_old := run.engine.global_steps == 0)
        assert from_all(is_old) == [is_old] * 2
        assert_equal(streamed(run.engine, master=True), old if is_old else new)
    assert outcomes == {False, True}


@zero2_and_zero3
def test_a_restore_that_was_cut_short_twice_can_be_repeated(ranks, stage):
    run = start(Setup(stage, extra=ACCUMULATING), depth=1)
    run.train(3)
    point, expected = snapshot(run.engine), course(run, 2)
    with faults.at_event(0, None, image.__file__) as places:
        point.restore()
    write = image.Writer.write
    for number in range(1, len(places) // 3, len(places) // 60):

        def interrupted(writer, number=number):
            with faults.at_event(number, faults.raising(KeyboardInterrupt), image.__file__):
                write(writer)

        run.train(1)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(image.Writer, "write", interrupted)
            point.restore()
        point.restore(all_generators=True)
        run.steps = 3
        assert course(run, 2) == expected, number


@over(Setup(2), Setup(3))
def test_under_inference_mode(ranks, setup):
    alone, run = setup.start().train(4), setup.trained()
    with torch.inference_mode():
        point = snapshot(run.engine)
    run.train(1)
    with torch.inference_mode():
        point.restore()
    run.steps = 2
    assert run.train(2) == alone[2:]
