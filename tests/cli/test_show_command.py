"""`deepspeed-clean show` opens every saved report, however it was saved again, or says in one line why not."""

import json
import random
from xml.etree import ElementTree

import pytest

from deepspeed_clean import cli
from deepspeed_clean.reports import saved

from tests.reports.test_reports import KINDS, SAVED

HOSTILE = "_a\x1b[2J\x00$\\frac$<b>\nz"
ESCAPED = r"_a\x1b[2J\x00$\frac$<b>\nz"


@pytest.fixture
def show(capsys):
    def run(*arguments):
        status = cli.main(["show", *map(str, arguments)])
        output, errors = capsys.readouterr()
        assert (status, output) == (2, "") and errors.count("\n") == 1 if errors else status == 0
        return output or errors

    return run


def fields(kind):
    return json.loads((SAVED / f"{kind}-1.json").read_bytes())


def write(path, content):
    path.write_text(json.dumps(content))
    return path


def texts_in(picture):
    """matplotlib puts each text in a comment. Parsing fails if there is a control character."""
    ElementTree.parse(picture)
    return picture.read_text()


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_in_every_encoding(show, tmp_path, kind):
    text = (SAVED / f"{kind}-1.json").read_text()
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be"):
        (tmp_path / "report").write_text(text, encoding, newline="\r\n")
        assert show(tmp_path / "report") == f"{KINDS[kind].model_validate_json(text)}\n"


def test_ranks_side_by_side(show, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for rank in (0, 1):
        write(tmp_path / f"rank{rank}", fields("teardown") | {"rank": rank, "freed_bytes": (rank + 1) * 2**30})
    output = show("rank0", "rank1")
    assert "on rank 0" in output and "on rank 1" in output
    header, freed, *_ = map(str.split, output.split("\n\n")[-1].splitlines())
    assert (header, freed) == (["rank0", "rank1"], ["freed", "1.0", "GiB", "2.0", "GiB"])


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"holders"}))
def test_plots_of_one_and_of_several(show, tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    names = [write(tmp_path / name, fields(kind)).name for name in ("rank0", "_rank$1$\x1b")]
    show(names[0], "--plot", "one.png")
    assert (tmp_path / "one.png").read_bytes().startswith(b"\x89PNG")
    show(*names, "--plot", "both.svg")
    assert all(name in texts_in(tmp_path / "both.svg") for name in ("rank0", r"_rank$1$\x1b"))


@pytest.mark.parametrize(
    ("kind", "place"),
    [
        ("teardown", ("survivors", 0, "holder")),
        ("teardown", ("notes", 0)),
        ("holders", ("holders", 0, "path")),
        ("watch", ("findings", 1, "holder")),
        ("engines", ("engines", 0, "model")),
        ("segments", ("segments", 0, "owners", 0, "name")),
    ],
)
def test_control_characters_in_names_stay_text(show, tmp_path, kind, place):
    content = holder = fields(kind)
    for key in place[:-1]:
        holder = holder[key]
    holder[place[-1]] = HOSTILE
    assert ESCAPED in str(KINDS[kind].model_validate(content))
    assert ESCAPED in show(write(tmp_path / "report", content))
    if kind in ("engines", "segments"):
        show(tmp_path / "report", "--plot", tmp_path / "plot.svg")
        assert ESCAPED.partition("<")[0] in texts_in(tmp_path / "plot.svg")


def test_what_cannot_be_shown_gets_one_line_with_the_cause(show, tmp_path):
    teardown, path = SAVED / "teardown-1.json", tmp_path / "report"
    for content, cause in (
        (teardown.read_bytes()[:100], "cut short"),
        (b"", "cut short"),
        (b"\x80\x02}q", "not JSON"),
        (b"[" * 10**6, "not JSON"),
        (b"[1]", "no report"),
        (b'{"train_batch_size": 8, "path": "x"}', "no report"),
        (b'{"format_version": 2}', "Upgrade"),
        (json.dumps(fields("teardown") | {"rank": "first"}).encode(), "TeardownReport: rank:"),
        (json.dumps(fields("watch") | {"ranks": []}).encode(), "do not fit together"),
        (b" " * (saved.LARGEST + 1), "over 64.0 MiB"),
    ):
        path.write_bytes(content)
        assert cause in show(path)
    assert "No such file" in show(tmp_path / "missing\n") and "Is a directory" in show(tmp_path)
    assert "one kind at a time" in show(teardown, SAVED / "watch-1.json")
    assert "no sizes to draw" in show(SAVED / "holders-1.json", "--plot", tmp_path / "plot.png")
    assert ".png or .svg" in show(teardown, "--plot", tmp_path / "plot.txt")
    assert "cannot be written" in show(teardown, "--plot", tmp_path / "missing" / "plot.png")


@pytest.mark.parametrize("kind", KINDS)
def test_a_report_with_any_one_field_changed_never_crashes(show, tmp_path, kind):
    generator = random.Random(kind)
    for _ in range(150):
        content = holder = fields(kind)
        while True:
            key = generator.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not (holder[key] and isinstance(holder[key], dict | list) and generator.random() < 0.7):
                break
            holder = holder[key]
        holder[key] = generator.choice([None, [], {}, -1, 10**400, 0.5, HOSTILE, "\ud800", True])
        output = show(write(tmp_path / "report", content), SAVED / f"{kind}-1.json")
        assert output.replace("\n", "").isprintable()
