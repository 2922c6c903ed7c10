"""The series in patches/, applied to a copy of the installed DeepSpeed."""

import ctypes.util
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rig.ranks import HAS_GPU

TESTS = Path(__file__).parent
INSTALLED = Path(importlib.util.find_spec("deepspeed").origin).parent
SERIES = dict(enumerate(sorted(TESTS.parent.glob("patches/*.patch")), 1))
# How each patch's regression test fails without it.
SYMPTOMS = {
    1: ["assert len(FWD_MODULE_STACK) == depth"],
    2: ["assert optimizer() is None\n"],
    3: ["assert optimizer() is None and model() is None"],
    4: ["'active_sub_modules': {0}"],
    5: ["assert torch.equal(safe_get_full_fp32_param(model.weight), model.weight.float())"],
    6: ["'NoneType' object has no attribute 'is_allocated'"],
    7: ["unexpected keyword argument 'full'"],
    8: ["assert not handle.is_pinned(probe)"],
    9: ["not the model's matrix"],
    10: ["output with shape [] doesn't match the broadcast shape [1]"],
    11: ["Cannot partition a param in flight"],
    12: ["is not registered"],
    13: ["assert max(model.whole) <= 2"],
    14: ["torch.equal(param.ds_tensor, values)", "exceeds dimension size"],
    15: ["Offloading is supported only for DeepSpeed FusedAdam"],
    16: ["Expected all tensors to be on the same device"],
    17: ["the step undid the edit"],
    18: ["cannot pickle"],
    19: ["gathered weights are still alive"],
}
NEEDS = {3: [2]}

pytestmark = pytest.mark.skipif(importlib.metadata.version("deepspeed") != "0.20.4", reason="the series is for 0.20.4")


def patched_copy(folder, numbers):
    """Those patches whole, and the tests alone of the others."""
    shutil.copytree(INSTALLED, folder / "deepspeed")
    shutil.copytree(TESTS / "upstream", folder / "tests")
    subprocess.run(["git", "init", "-q"], cwd=folder, check=True)
    for number, patch in SERIES.items():
        only_tests = ["--include=tests/*"] * (number not in numbers)
        subprocess.run(["git", "apply", "--whitespace=error", *only_tests, patch], cwd=folder, check=True)


def outcomes(folder, *arguments, cwd=None):
    """By file name, the outcomes of tests with that copy of DeepSpeed; and each error from its innermost frame on."""
    paths = os.pathsep.join(map(str, (folder, folder / "tests", TESTS.parent)))
    variables = os.environ | {"PYTHONPATH": paths, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    variables["INSTALLED_DEEPSPEED"] = str(INSTALLED)
    command = [sys.executable, "-m", "pytest", "-q", "-rA", "--tb=short", "--show-capture=no", *arguments]
    output = subprocess.run(command, cwd=cwd or folder, env=variables, capture_output=True, text=True).stdout
    print(output)
    found = {}
    for outcome, path in re.findall(r"^(PASSED|FAILED|ERROR) ([^\s:]+)", output, re.MULTILINE):
        found.setdefault(Path(path).name, set()).add(outcome)
    errors = output.partition("short test summary")[0].split("\nlocals: ")[:-1]
    return found, [error.rpartition('  File "')[2] for error in errors]


def regression_test(number):
    (path,) = re.findall(r"^\+\+\+ b/(tests/unit/\S+)", SERIES[number].read_text(), re.MULTILINE)
    return path


def runnable(numbers):
    can_run = {8: ctypes.util.find_library("aio"), 16: HAS_GPU}
    return [number for number in numbers if number in SERIES and can_run.get(number, True)]


@pytest.mark.parametrize("number", range(len(SERIES) + 1))
@pytest.mark.sample(1)
def test_each_regression_test_fails_before_its_patch_and_passes_after(tmp_path, number):
    """A patch is applied alone. The same run tries the next patch's test, which must still fail."""
    patched_copy(tmp_path, [*NEEDS.get(number, []), number])
    expected = {regression_test(each): {"PASSED"} for each in runnable([number])}
    expected |= {regression_test(each): {"FAILED"} for each in runnable([number + 1])}
    if not expected:
        pytest.skip("its test needs a GPU")
    found, errors = outcomes(tmp_path, *expected)
    assert found == {Path(path).name: outcome for path, outcome in expected.items()}
    for each in runnable([number + 1]):
        assert errors and all(any(symptom in error for symptom in SYMPTOMS[each]) for error in errors), errors


def test_the_whole_series_passes_its_tests_and_the_main_one(tmp_path):
    patched_copy(tmp_path, SERIES)
    paths = [*map(regression_test, runnable(SERIES)), "tests/main_teardown.py"]
    assert outcomes(tmp_path, *paths)[0] == {Path(path).name: {"PASSED"} for path in paths}


def test_patch_does_no_harm_on_top_of_the_series(tmp_path):
    patched_copy(tmp_path, SERIES)
    files = ["teardown/test_plain_model.py", "fixes/test_no_destroy.py", "teardown/test_gathered.py"]
    # Left out are the controls that expect stock DeepSpeed to leak, and most of the configurations.
    chosen = "(only_the_weights and bf16-configured-2) or reach_every_rank or in_flight or user_kept or dropped_engine"
    found, _ = outcomes(tmp_path, *(f"tests/{name}" for name in files), "--all-cases", "-k", chosen, cwd=TESTS.parent)
    assert found == {Path(name).name: {"PASSED"} for name in files}


@pytest.mark.parametrize("patch", SERIES.values(), ids=lambda patch: patch.name[:4])
def test_the_series_follows_deepspeeds_conventions(patch):
    text = patch.read_text()
    added = [line[1:] for line in text.splitlines() if line.startswith("+") and not line.startswith("+++")]
    assert max(map(len, added)) <= 119
    assert not re.search(r"deepspeed_clean|torch\.cuda|torch\.distributed|Signed-off-by", "\n".join(added))
    assert len(re.findall(r"\.py\nnew file mode", text)) == added.count("# SPDX-License-Identifier: Apache-2.0")
