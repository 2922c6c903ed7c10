"""The watch itself: its lifetime, what it leaves alone, and where its findings go."""

import csv
import gc
import logging.handlers
import tracemalloc
import weakref

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine
from deepspeed.pipe import PipelineModule
from torch import nn

import deepspeed_clean
from deepspeed_clean import DestroyedError, OptionError, RankError, WatchReport
from deepspeed_clean.watching.evidence import storages
from deepspeed_clean.watching.evidence.sampling import Sample, Timeline
from deepspeed_clean.watching.judging.trend import Trend

from rig import hugging_face as hf
from rig import lit
from rig.faults import raising
from rig.measure import MIB
from rig.planted import block, train, watched
from rig.setups import over, two_ranks
from rig.training import Setup, batch, device


@over(Setup(2), Setup(3))
def test_watching_changes_no_loss_and_leaves_the_classes_as_they_were(ranks, setup):
    methods, kept = dict(vars(DeepSpeedEngine)), []
    expected = train(setup.start().engine, 40)
    run = setup.start()
    with deepspeed_clean.watch(run.model) as watch, pytest.warns(deepspeed_clean.DeepSpeedCleanWarning):
        assert train(run.engine, 40, after_step=lambda _: kept.append(block())) == expected
    assert dict(vars(DeepSpeedEngine)) == methods
    train(run.engine, 1)
    assert watch.report().steps == 40


def test_a_look_keeps_no_tensor_alive(ranks):
    engine, kept = Setup(2).start().engine, []
    gc.disable()
    with deepspeed_clean.watch(engine), pytest.warns(deepspeed_clean.DeepSpeedCleanWarning):
        train(engine, 40, after_step=lambda _: kept.append(block()))
        references = [torch.multiprocessing.reductions.StorageWeakRef(each.untyped_storage()) for each in kept]
        kept.clear()
        assert all(reference.expired() for reference in references)


@pytest.mark.parametrize("end", ["destroy", "release", "drop"])
def test_a_watch_ends_with_its_engine(ranks, end):
    deepspeed_clean.patch()
    step = DeepSpeedEngine.step
    run = Setup(2).start()
    watch, optimizer = deepspeed_clean.watch(run.engine), weakref.ref(run.optimizer)
    run.train(3)
    if end == "destroy":
        run.engine.destroy()
    elif end == "release":
        assert deepspeed_clean.release(run.engine).survivors == ()
    else:
        del run
        gc.collect()
        assert optimizer() is None
    assert DeepSpeedEngine.step is step and watch.report().steps == 3


def test_two_engines_are_watched_apart(ranks):
    first, second = Setup(2).start(), Setup(3).start()
    with deepspeed_clean.watch(first.engine) as one:
        with deepspeed_clean.watch(second.engine) as other:
            first.train(2)
            second.train(3)
        first.train(2)
    assert (one.report().steps, other.report().steps) == (4, 3)


def test_each_forward_pass_is_a_step_of_an_engine_that_does_not_train(ranks):
    run, kept = Setup(3, optimizer="none").start(), []
    with deepspeed_clean.watch(run.engine) as watch, pytest.warns(deepspeed_clean.DeepSpeedCleanWarning, match="kept"):
        for _ in range(40):
            run.train(1)
            kept.append(block())
    assert (watch.report().steps, watch.report().verdict) == (40, "live-tensors")


def test_a_pipelines_steps_are_counted(ranks):
    model = PipelineModule([nn.Linear(4, 4), nn.Linear(4, 4)], num_stages=1, loss_fn=nn.functional.mse_loss)
    config = Setup(0, "fp32", extra={"gradient_accumulation_steps": 2}).config()
    engine = deepspeed.initialize(model=model, config=config)[0]
    data = iter([(torch.ones(4, 4), torch.ones(4, 4))] * 6)
    with deepspeed_clean.watch(engine) as watch:
        for _ in range(3):
            engine.train_batch(data)
    assert watch.report().steps == 3


def test_bad_arguments(ranks):
    run = Setup(2).start()
    for thing, options, words in (
        (3, {}, "not int"),
        (nn.ReLU(), {}, "no running"),
        (run.engine, {"remedy": 1}, "True"),
    ):
        with pytest.raises(OptionError, match=words):
            deepspeed_clean.watch(thing, **options)
    deepspeed_clean.release(run.engine)
    with pytest.raises(DestroyedError, match="has been destroyed"):
        deepspeed_clean.watch(run.engine)


def test_a_fault_in_the_watch_does_not_end_the_training(ranks):
    engine, kept = Setup(2).start().engine, []
    storages.all_tensors = lambda: 1 / 0
    with deepspeed_clean.watch(engine) as watch:
        assert len(train(engine, 30, after_step=lambda _: kept.append(block()))) == 30
    assert "ZeroDivisionError" in watch.report().notes[0]


def test_a_million_steps_take_bounded_memory():
    timeline, trend = Timeline(), Trend()
    for step in range(1, 1_000_001):
        if step == 990_000:
            tracemalloc.start()
        timeline.add((step, 0, 0, 0, 0, 0, 7 * (step == 123_456)))
        if step < 70_000 or step > 990_000:
            trend.add(Sample(*[step] * len(Sample._fields)))
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    points = timeline.points()
    assert 256 <= len(points) <= 512 and grown < 50_000
    assert (points[-1].step, max(point.rss for point in points)) == (1_000_000, 7)


@pytest.mark.parametrize(("steps", "leaks", "words"), [(8, True, "local kept"), (8, False, "Nothing was growing")])
def test_it_speaks_up_when_memory_runs_out(ranks, steps, leaks, words):
    run, kept, messages = Setup(2).start(), [], []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("deepspeed_clean").addHandler(handler)
    with pytest.raises(RuntimeError, match="memory"), deepspeed_clean.watch(run.engine):
        train(run.engine, steps, after_step=lambda _: leaks and kept.append(block(8 * MIB)))
        run.model.norm.register_forward_hook(lambda *_: torch.empty(2**50, device=device()))
        run.engine(batch())
    (message,) = messages
    assert message.startswith("Memory ran out in forward, on rank 0, after 8 steps.") and words in message


@pytest.mark.parametrize("text", ["cuDNN error: CUDNN_STATUS_ALLOC_FAILED", "std::bad_alloc"])
def test_it_knows_the_words_of_other_allocators(ranks, text):
    run, messages = Setup(2).start(), logging.handlers.BufferingHandler(10)
    logging.getLogger("deepspeed_clean").addHandler(messages)
    run.model.norm.register_forward_hook(raising(lambda _: RuntimeError(text)))
    with pytest.raises(RuntimeError, match=text), deepspeed_clean.watch(run.engine):
        run.engine(batch())
    assert messages.buffer[0].getMessage().startswith("Memory ran out in forward")


@two_ranks
def test_ranks_are_merged_only_when_asked(ranks):
    def collectives():
        return [group._get_sequence_number_for_group() for group in dist.distributed_c10d._world.pg_map]

    engine, kept, rank = Setup(2).start().engine, [], dist.get_rank()
    train(engine, 2)
    counts = [collectives()]
    train(engine, 40)
    counts.append(collectives())
    with deepspeed_clean.watch(engine) as watch:
        train(engine, 40, after_step=lambda _: rank and kept.append(block()))
    assert watch.report().verdict == ("steady", "live-tensors")[rank]
    merged = watch.report(merge_ranks=True)
    assert all(c - b == b - a for a, b, c in zip(*counts, collectives(), strict=True))
    assert (merged.verdict, merged.ranks, [each.rank for each in merged.findings]) == ("live-tensors", (0, 1), [1])
    if rank == 0:
        with pytest.raises(RankError, match="did not join"):
            watch.report(merge_ranks=True, timeout=0.2)


def test_json_plot_and_monitor(ranks, tmp_path):
    monitor = {"csv_monitor": {"enabled": True, "output_path": str(tmp_path), "job_name": "job"}}
    kept = []
    report, _ = watched(Setup(2, extra=monitor).start().engine, 40, after_step=lambda _: kept.append(block()))

    assert WatchReport.model_validate_json(report.model_dump_json()) == report
    name = "allocated" if torch.cuda.is_available() else "heap"
    expected = [getattr(point, name) / MIB for point in report.timeline]
    assert expected[-1] - expected[9] == pytest.approx(30, abs=4)
    (scalars,) = tmp_path.glob(f"job/*{'Memory_' + name}_MiB.csv")
    assert [float(row[1]) for row in list(csv.reader(scalars.open()))[1:]] == expected
    figure = report.plot(tmp_path / "timeline.png")
    assert list(next(line for line in figure.axes[0].lines if line.get_label() == name).get_ydata()) == expected
    assert (tmp_path / "timeline.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(OptionError, match="png"):
        report.plot(tmp_path / "timeline.txt")


@pytest.mark.parametrize(("stage", "leaks"), [(2, True), (3, False)])
@pytest.mark.sample(1)
def test_the_trainers_callback(ranks, stage, leaks):
    from deepspeed_clean.callbacks.transformers import WatchCallback

    trainer, callback, kept = hf.trainer(stage, max_steps=40, **hf.CHECKPOINTING), WatchCallback(), []
    with pytest.raises(deepspeed_clean.DeepSpeedCleanError, match="no report yet"):
        callback.report()
    trainer.add_callback(callback)
    trainer.model.lm_head.register_forward_hook(lambda _, inputs, out: kept.append(out.detach()) if leaks else None)
    trainer.train()
    report = callback.report()
    assert (report.verdict, report.steps) == ("live-tensors" if leaks else "steady", 40)


@pytest.mark.parametrize(("stage", "leaks"), [(2, False), (3, True)])
def test_lightnings_callback(ranks, stage, leaks):
    from deepspeed_clean.callbacks.lightning import WatchCallback

    module, callback = lit.Module(), WatchCallback(remedy=True)
    module.outputs = []
    module.net.register_forward_hook(lambda _, inputs, loss: module.outputs.append(loss) if leaks else None)
    lit.trainer(stage, callbacks=[callback]).fit(module, lit.loader(40))
    report = callback.report()
    assert (report.verdict, report.steps) == ("live-tensors" if leaks else "steady", 40)
    assert not leaks or report.holder.endswith(".outputs")
