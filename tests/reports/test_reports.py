"""Reports print as tables, and the JSON of every released format still opens."""

import json
import types
from pathlib import Path

import pydantic
import pytest

import deepspeed_clean
from deepspeed_clean import EnginesReport, HoldersReport, MemoryReport, SegmentsReport, TeardownReport, WatchReport
from deepspeed_clean.reports import CheckReport, SleepReport, saved

from rig import measure
from rig.setups import over
from rig.training import Setup

SAVED = Path(__file__).parents[1] / "saved"
KINDS = {
    "teardown": TeardownReport,
    "engines": EnginesReport,
    "check": CheckReport,
    "memory": MemoryReport,
    "holders": HoldersReport,
    "segments": SegmentsReport,
    "sleep": SleepReport,
    "watch": WatchReport,
}


@pytest.mark.parametrize("path", sorted(SAVED.glob("*.json")), ids=lambda path: path.name)
def test_a_saved_report_opens_whole(path):
    report = KINDS[path.name.partition("-")[0]].model_validate_json(path.read_text())
    assert json.loads(report.model_dump_json(exclude_unset=True)) == json.loads(path.read_text())


@pytest.mark.parametrize("kind", KINDS)
def test_a_notebook_shows_what_print_shows(kind):
    report, shown = KINDS[kind].model_validate_json((SAVED / f"{kind}-1.json").read_text()), []
    report._repr_pretty_(types.SimpleNamespace(text=shown.append), cycle=False)
    assert shown == [str(report)]
    assert "\n" in shown[0] and "format_version" not in shown[0]


def test_a_report_of_an_unknown_format_is_refused():
    fields = json.loads((SAVED / "teardown-1.json").read_text())
    with pytest.raises(pydantic.ValidationError, match="format_version"):
        TeardownReport.model_validate(fields | {"format_version": 99})


def test_the_teardown_table():
    assert str(TeardownReport.model_validate_json((SAVED / "teardown-1.json").read_text())).splitlines() == [
        "Released ZeRO-2 engine on rank 0 in 0.02 s: freed 3.0 GiB, kept 516.0 MiB of weights (device)",
        "            before      after",
        "allocated  3.5 GiB  518.0 MiB",
        "reserved   5.0 GiB  522.0 MiB",
        "rss        2.0 GiB    2.0 GiB",
        "still referenced: a gradient, 2.0 MiB (gradients, device), held by train.LAST; its segment strands 18.0 MiB",
        "failed: stop the engine",
        "note: A note.",
    ]


@over(Setup(0), Setup(2), Setup(3))
def test_a_real_report_agrees_with_the_allocators(ranks, setup):
    deepspeed_clean.release(setup.trained().engine)
    run = setup.trained(width=1000)
    before = measure.settled()

    report = deepspeed_clean.release(run.engine)

    assert report.freed_bytes == pytest.approx(before - measure.live(), rel=0.05)
    assert report.weights_bytes == measure.size_of([*run.model.parameters(), *run.model.buffers()])
    assert report.survivors == ()
    assert TeardownReport.model_validate_json(report.model_dump_json()) == report
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        report.seconds = 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_report_says_its_kind_and_one_that_does_not_still_opens(tmp_path, kind):
    older = SAVED / f"{kind}-1.json"
    assert "kind" not in json.loads(older.read_text())
    report = saved.read(older)
    (newer := tmp_path / "report.json").write_text(report.model_dump_json())

    assert json.loads(newer.read_text())["kind"] == kind
    assert type(report) is KINDS[kind] and saved.read(newer) == report


def test_the_kind_decides_whatever_other_fields_there_are(tmp_path):
    fields, path = json.loads((SAVED / "holders-1.json").read_text()), tmp_path / "report.json"
    path.write_text(json.dumps(fields | {"kind": "holders", "freed_bytes": 1}))
    assert type(saved.read(path)) is HoldersReport
    path.write_text(json.dumps(fields | {"kind": "recovery"}))
    with pytest.raises(deepspeed_clean.OptionError, match="unknown kind"):
        saved.read(path)
