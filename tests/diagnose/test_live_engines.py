"""`live_engines()`."""

import inspect
import weakref

import deepspeed
import pytest

import deepspeed_clean
from deepspeed_clean import EnginesReport

from rig import measure
from rig.leaks import LARGE, warm_up
from rig.training import Net, Setup


def test_it_lists_each_engine_oldest_first_until_it_is_released(ranks):
    assert str(deepspeed_clean.live_engines()) == "0 live engines on rank 0"
    before_the_patch = Setup(3).trained()
    deepspeed_clean.patch()
    line = inspect.currentframe().f_lineno + 1
    stopped, *_ = deepspeed.initialize(model=Net(), config=Setup(2).config())
    stopped.destroy()
    released, last = Setup(1).trained(), Setup(0).trained()
    deepspeed_clean.release(released.engine)

    report = deepspeed_clean.live_engines()

    assert [(each.model, each.stage, each.state) for each in report] == [
        ("Net", 3, "running"),
        ("Net", 2, "stopped"),
        ("Net", 0, "running"),
    ]
    assert [each.made_at for each in report][:2] == [None, f"{__file__}:{line}"]
    assert EnginesReport.model_validate_json(report.model_dump_json()) == report
    assert before_the_patch.train(1) and last.train(1)


@pytest.mark.parametrize("stage", [2, 3])
def test_the_bytes_agree_with_the_allocators_and_the_report_keeps_nothing(ranks, stage):
    deepspeed_clean.patch()
    start = warm_up(Setup(stage))
    run = Setup(stage).trained(**LARGE)
    engine = weakref.ref(run.engine)

    (listed,) = report = deepspeed_clean.live_engines()

    assert listed.nbytes == pytest.approx(measure.settled() - start, rel=0.05)
    del run
    assert not deepspeed_clean.live_engines()
    assert engine() is None and len(report) == 1


def test_a_name_stays_text(ranks):
    run = Setup(0).start(type("a\x1b[2J\nb", (Net,), {})())
    assert str(deepspeed_clean.live_engines()).splitlines()[2].startswith(r"a\x1b[2J\nb  ZeRO-0  running")
    assert run.train(1)
