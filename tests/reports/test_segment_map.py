"""The picture of a saved `SegmentsReport`."""

import sys
from pathlib import Path

import pytest

from deepspeed_clean import DeepSpeedCleanError, OptionError, SegmentsReport

REPORT = SegmentsReport.model_validate_json((Path(__file__).parents[1] / "saved/segments-1.json").read_text())


def drawn(report):
    """Bytes by the legend's label."""
    (axes,) = report.plot().axes
    return {bars.get_label(): round(sum(bar.get_width() for bar in bars) * 2**20) for bars in axes.containers}


def test_the_bars_have_the_reports_sizes():
    found = drawn(REPORT)
    assert found.pop("stranded") == REPORT.stranded
    assert sum(found.values()) == REPORT.allocated
    assert {label.replace(" ", "_") for label in found} == {o.role for each in REPORT.segments for o in each.owners}


def test_many_segments_share_a_bar_and_lose_no_bytes():
    many = REPORT.model_copy(update={"segments": REPORT.segments * 100})
    assert len(many.plot().axes[0].get_yticks()) == 25
    assert drawn(many) == {label: 100 * nbytes for label, nbytes in drawn(REPORT).items()}


@pytest.mark.parametrize(("name", "mark"), [("map.png", b"PNG"), ("map.SVG", b"<svg")])
def test_it_saves_png_and_svg(tmp_path, name, mark):
    REPORT.plot(tmp_path / name)
    assert mark in (tmp_path / name).read_bytes()[:400]


def test_what_cannot_be_drawn_is_explained(tmp_path, monkeypatch):
    with pytest.raises(OptionError, match=r"\.png or \.svg"):
        REPORT.plot(tmp_path / "map.txt")
    with pytest.raises(DeepSpeedCleanError, match="no CUDA device"):
        SegmentsReport(path="none", reason="there is no CUDA device").plot()
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(DeepSpeedCleanError, match=r"deepspeed-clean\[plot\]"):
        REPORT.plot()
