"""`deepspeed-clean check`, run as a user runs it."""

import importlib.metadata
import os
import subprocess
import sys

from deepspeed_clean import cli
from deepspeed_clean.cli import check, check_side
from deepspeed_clean.reports import CheckReport
from deepspeed_clean.teardown import steps

from rig import installs
from rig.measure import MIB


def command(*arguments, **environment):
    return subprocess.run(
        [sys.executable, "-m", "deepspeed_clean", *arguments],
        capture_output=True,
        text=True,
        env=os.environ | environment,
    )


def test_stock_leaks_and_patched_does_not(tmp_path):
    site, in_a_launchers_shell = installs.from_a_wheel(tmp_path), {"WORLD_SIZE": "8", "RANK": "3"}
    done = installs.run(site, site / "bin/deepspeed-clean", "check", "--json", **in_a_launchers_shell)

    assert done.returncode == 0, done.stdout + done.stderr
    report = CheckReport.model_validate_json(done.stdout)
    assert {run.patched for run in report.runs} == {False, True}
    for run in report.runs:
        assert max(run.left_bytes) <= 2 * MIB if run.patched else min(run.left_bytes) > 2 * report.weights_bytes
    assert f"torch {report.versions['torch']}" in str(report)
    assert "PASSED" in str(report)


def test_a_leak_on_the_patched_side_fails_it(ranks):
    steps.empty_engines = lambda target: None
    steps.verify = lambda *args: None  # It would notice first.
    check_side.CONFIGURATIONS, check_side._CYCLES = {"ZeRO-2": {"stage": 2}}, 1
    check._run_side = lambda side: check_side.run(patched=side == "patched")

    assert cli.main(["check"]) == 1


def test_a_side_that_cannot_run_is_an_error_with_its_log():
    done = command("check", DS_ACCELERATOR="abacus")
    assert done.returncode == 2
    assert "the stock side failed" in done.stderr
    assert "abacus" in done.stderr


def test_it_tells_its_version():
    done = command("--version")
    assert (done.returncode, done.stdout) == (0, f"deepspeed-clean {importlib.metadata.version('deepspeed-clean')}\n")


def test_without_a_command_it_shows_its_usage():
    done = command()
    assert done.returncode == 2
    assert "usage: deepspeed-clean" in done.stderr
