"""The released names that the user docs show. An entry changes only with an upgrade step in the changelog."""

import importlib.metadata
import inspect
import pkgutil
import re
import sys
from pathlib import Path

import pytest
import torch

import deepspeed_clean
from deepspeed_clean import cli, reports

from rig.training import Setup

SAVED = Path(__file__).with_name("saved")

# Each lambda has the released signature.
SIGNATURES = {
    "patch": lambda: ...,
    "unpatch": lambda: ...,
    "release": lambda thing, *, weights="auto", master=False, timeout=600: ...,
    "scope": lambda *, weights="auto", timeout=600: ...,
    "memory_report": lambda engine=None, *, merge_ranks=False, timeout=600: ...,
    "segments": lambda device=None, *, owners=True, native=None: ...,
    "find_holders": lambda thing, *, limit=5, timeout=10: ...,
    "watch": lambda engine, *, remedy=False: ...,
    "iter_weights": lambda thing, device=None, dtype=None, master=False, merge_adapters=False, *, timeout=600: ...,
    "save_weights": lambda thing, folder, dtype=None, master=False, merge_adapters=False, *, timeout=600: ...,
    "load_weights": lambda thing, source, reset_optimizer=False, strict=True, *, timeout=600: ...,
    "sleep": lambda thing, keep=(), folder=None, *, timeout=600: ...,
    "asleep": lambda thing, keep=(), folder=None, *, timeout=600: ...,
    "wake": lambda thing, only=None, *, free_buffers=False, timeout=600: ...,
    "snapshot": lambda thing, device="cpu", trainable_only=False, *, timeout=600: ...,
    "live_engines": lambda: ...,
    "callbacks.trl.sleep_while_generating": lambda trainer: ...,
    "TeardownError": lambda message, report=None: ...,
    "SegmentsReport.plot": lambda self, path=None: ...,
    "WatchReport.plot": lambda self, path=None: ...,
    "callbacks.transformers.WatchCallback": lambda *, remedy=False: ...,
    "callbacks.transformers.WatchCallback.report": lambda self, *, merge_ranks=False, timeout=600: ...,
    "callbacks.lightning.WatchCallback": lambda *, remedy=False: ...,
    "callbacks.lightning.WatchCallback.report": lambda self, *, merge_ranks=False, timeout=600: ...,
}
BASE = deepspeed_clean.DeepSpeedCleanError
ERRORS = {
    "DeepSpeedCleanError": [RuntimeError],
    "OptionError": [BASE, ValueError, TypeError],
    "DoesNotFitError": [BASE, MemoryError],
    "RankError": [BASE],
    "DestroyedError": [BASE, AttributeError],
    "NoWeightsError": [BASE],
    "TeardownError": [BASE],
    "DeepSpeedCleanWarning": [UserWarning],
}
FIELDS = {
    "TeardownReport": "format_version rank stage weights master weights_bytes freed_bytes before after survivors "
    "failed_steps notes seconds",
    "MemoryReport": "format_version engines roles places ranks process total",
    "SegmentsReport": "format_version path reason device reserved allocated releasable stranded outside segments",
    "HoldersReport": "format_version subject holders complete seconds",
    "WatchReport": "format_version verdict steps ranks findings actions notes timeline bytes_per_step phase holder "
    "steps_left advice",
    "CheckReport": "format_version versions device weights_bytes limit_bytes runs passed",
    "Action": "rank step what times",
    "CheckRun": "configuration patched left_bytes weights_intact",
    "Finding": "verdict rank step nbytes bytes_per_step phase holder steps_left cured advice",
    "Holder": "kind path",
    "Owner": "role name nbytes",
    "Point": "step allocated peak_allocated reserved pinned heap rss",
    "Readings": "allocated reserved pinned rss",
    "Segment": "address size stream pool private_pool expandable allocated active free largest_free releasable owners "
    "stranded",
    "Survivor": "name role place nbytes holder stranded",
}
VALUES = {
    "Place": "device, pinned, host",
    "Role": "weights, master_weights, optimizer_state, gradients, buckets, gathered_parameters, offload_buffers, "
    "other",
    "Placement": "device, cpu, rank0, sharded, discard",
    "HolderKind": "python, native, garbage",
    "Phase": "forward, backward, step, between steps, checkpoint",
    "Verdict": "steady, live-tensors, garbage-cycles, fragmentation, gathered-parameters, pinned-cache, host-heap, "
    "page-cache",
}


def resolve(name):
    return pkgutil.resolve_name(f"deepspeed_clean.{name}")


def test_the_top_level_names():
    functions = [name for name in SIGNATURES if "." not in name]
    assert {*functions, *ERRORS, *list(FIELDS)[:5]} <= set(deepspeed_clean.__all__) <= set(dir(deepspeed_clean))


def test_signatures(ranks):
    for name, released in SIGNATURES.items():
        before, now = (inspect.signature(each).parameters for each in (released, resolve(name)))
        for position, old in enumerate(before.values()):
            new = now[old.name]
            assert new.kind in (old.kind, new.POSITIONAL_OR_KEYWORD), (name, old)
            assert old.default is old.empty or new.default == old.default, (name, old)
            assert old.kind is old.KEYWORD_ONLY or list(now).index(old.name) == position, (name, old)
        assert all(new.default is not new.empty for new in now.values() if new.name not in before), name


def test_the_options_of_destroy(ranks):
    deepspeed_clean.patch()
    assert Setup(2).start().engine.destroy() is None
    assert Setup(2).start().engine.destroy(True).weights == "device"
    report = Setup(3).start().engine.destroy(full=True, weights="cpu", master=True, timeout=5)
    assert (type(report), report.weights, report.master) == (deepspeed_clean.TeardownReport, "cpu", True)


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_is_caught_as_it_was(name):
    assert all(issubclass(resolve(name), base) for base in ERRORS[name])


@pytest.mark.parametrize("name", FIELDS)
def test_the_fields_of_a_report(name):
    kind = getattr(reports, name)
    properties = {key for key, member in vars(kind).items() if isinstance(member, property)}
    assert set(FIELDS[name].split()) <= {*kind.model_fields, *properties}


def test_the_values_in_reports():
    for name, values in VALUES.items():
        assert set(values.split(", ")) <= set(getattr(reports, name).__args__), name
    assert (reports.Place.__args__, reports.Role.__args__) == (reports.PLACES, reports.ROLES)


def test_the_entry_points():
    found = {
        (each.group, each.name): each.value for each in importlib.metadata.distribution("deepspeed-clean").entry_points
    }
    assert found["console_scripts", "deepspeed-clean"] == "deepspeed_clean.cli:main"
    assert found["pytest11", "deepspeed_clean"] == "deepspeed_clean.pytest_plugin"


def test_the_extras():
    extras = importlib.metadata.metadata("deepspeed-clean").get_all("Provides-Extra")
    assert {"accelerate", "lightning", "plot", "pytest", "transformers"} <= set(extras)


def test_the_marker(pytestconfig):
    (line,) = [line for line in pytestconfig.getini("markers") if line.startswith("deepspeed_clean(")]
    assert {"limit_mib=1", "weights='auto'", "timeout=600"} <= set(re.split(r"[(),] ?", line))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("run a.py --watch", ["a.py", "--watch", None]),
        ("run -m a", ["-m", "a", None]),
        ("run --module a", ["-m", "a", None]),
        ("run --watch a.py", ["a.py", "watch"]),
        ("run --remedy a.py", ["a.py", "remedy"]),
        ("--local_rank=1 run a.py", ["a.py", "--local_rank=1", None]),
    ],
)
def test_the_flags_of_run(monkeypatch, tmp_path, words, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.py").touch()
    monkeypatch.setattr("os.execve", lambda _, command, env: sys.exit([*command, env.get("DEEPSPEED_CLEAN_WATCH")]))
    with pytest.raises(SystemExit) as started:
        cli.main(words.split())
    assert started.value.code[-len(expected) :] == expected


@pytest.mark.parametrize(("outcome", "status"), [(True, 0), (False, 1), (BASE, 2), (KeyboardInterrupt, 130)])
def test_the_exit_status_of_check(monkeypatch, capsys, outcome, status):
    saved = reports.CheckReport.model_validate_json((SAVED / "check-1.json").read_text())

    def run():
        if not isinstance(outcome, bool):
            raise outcome
        return saved.model_copy(update={"passed": outcome})

    monkeypatch.setattr(cli.check, "run", run)
    assert cli.main(["check", "--json"]) == status
    if isinstance(outcome, bool):
        assert reports.CheckReport.model_validate_json(capsys.readouterr().out).passed is outcome


@pytest.mark.parametrize("path", sorted(SAVED.glob("models-*.pt")), ids=lambda path: path.name)
def test_models_that_were_pickled_after_a_teardown_load_and_train(ranks, path):
    deepspeed_clean.patch()
    for name, (model, weights, inputs, outputs) in torch.load(path, weights_only=False).items():
        torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
        torch.testing.assert_close(model(inputs), outputs)
        assert model[3].weight is model[0].weight, name

        engine = Setup(3).start(model).engine
        engine.backward(engine(inputs.to(engine.device, torch.bfloat16)).sum())
        engine.step()
        engine.destroy(full=True)
        assert not torch.equal(model[3].bias, weights["3.bias"].bfloat16()), name
