"""The series in patches/, applied to a copy of the installed DeepSpeed."""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
SERIES = sorted(TESTS.parent.glob("patches/*.patch"))
# How each patch's regression test fails without it.
SYMPTOMS = [
    "assert len(FWD_MODULE_STACK) == depth",
    "assert optimizer() is None\n",
    "assert optimizer() is None and model() is None",
    "'active_sub_modules': {0}",
    "assert torch.equal(safe_get_full_fp32_param(model.weight), model.weight.float())",
    "'NoneType' object has no attribute 'is_allocated'",
    "unexpected keyword argument 'full'",
]

pytestmark = pytest.mark.skipif(importlib.metadata.version("deepspeed") != "0.20.3", reason="the series is for 0.20.3")


def patched_copy(folder, count):
    """The first patches whole, and the tests alone of the one after them."""
    shutil.copytree(Path(importlib.util.find_spec("deepspeed").origin).parent, folder / "deepspeed")
    shutil.copytree(TESTS / "upstream", folder / "tests")
    subprocess.run(["git", "init", "-q"], cwd=folder, check=True)
    for number, patch in enumerate(SERIES[: count + 1]):
        only_tests = ["--include=tests/*"] * (number == count)
        subprocess.run(["git", "apply", "--whitespace=error", *only_tests, patch], cwd=folder, check=True)


def outcomes(folder, *arguments, cwd=None):
    """By file name, the outcomes of tests with that copy of DeepSpeed; and each error from its innermost frame on."""
    paths = os.pathsep.join(map(str, (folder, folder / "tests", TESTS.parent)))
    variables = os.environ | {"PYTHONPATH": paths, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-rA", "--tb=short", "--show-capture=no", *arguments]
    output = subprocess.run(command, cwd=cwd or folder, env=variables, capture_output=True, text=True).stdout
    print(output)
    found = {}
    for outcome, path in re.findall(r"^(PASSED|FAILED|ERROR) ([^\s:]+)", output, re.MULTILINE):
        found.setdefault(Path(path).name, set()).add(outcome)
    errors = output.partition("short test summary")[0].split("\nlocals: ")[:-1]
    return found, [error.rpartition('  File "')[2] for error in errors]


def regression_test(patch):
    (path,) = re.findall(r"^\+\+\+ b/(tests/unit/\S+)", patch.read_text(), re.MULTILINE)
    return path


@pytest.mark.parametrize("count", range(len(SERIES) + 1))
def test_each_regression_test_fails_before_its_patch_and_passes_after(tmp_path, count):
    patched_copy(tmp_path, count)
    expected = {regression_test(patch): {"PASSED"} for patch in SERIES[:count][-1:]}
    expected |= {regression_test(patch): {"FAILED"} for patch in SERIES[count : count + 1]}
    if count == len(SERIES):
        expected = {path: {"PASSED"} for path in (*map(regression_test, SERIES), "tests/main_teardown.py")}
    found, errors = outcomes(tmp_path, *expected)
    assert found == {Path(path).name: outcome for path, outcome in expected.items()}
    if count < len(SERIES):
        assert errors and all(SYMPTOMS[count] in error for error in errors), errors


def test_patch_does_no_harm_on_top_of_the_series(tmp_path):
    patched_copy(tmp_path, len(SERIES))
    files = ["teardown/test_memory.py", "fixes/test_no_destroy.py", "teardown/test_gathered.py"]
    # Left out are the controls that expect stock DeepSpeed to leak, and most of the configurations.
    chosen = "(only_the_weights and bf16-configured-2) or reach_every_rank or in_flight or user_kept or dropped_engine"
    found, _ = outcomes(tmp_path, *(f"tests/{name}" for name in files), "-k", chosen, cwd=TESTS.parent)
    assert found == {Path(name).name: {"PASSED"} for name in files}


@pytest.mark.parametrize("patch", SERIES, ids=lambda patch: patch.name[:4])
def test_the_series_follows_deepspeeds_conventions(patch):
    text = patch.read_text()
    added = [line[1:] for line in text.splitlines() if line.startswith("+") and not line.startswith("+++")]
    assert max(map(len, added)) <= 119
    assert not re.search(r"deepspeed_clean|torch\.cuda|torch\.distributed|Signed-off-by", "\n".join(added))
    assert text.count("new file mode") == added.count("# SPDX-License-Identifier: Apache-2.0")
