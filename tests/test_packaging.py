"""An installation has what the package reads at run time. test_check_command.py runs `check` from one."""

import sys

import pytest

from rig import installs


def contents(folder, *patterns):
    return {path.relative_to(folder): path.read_bytes() for pattern in patterns for path in folder.rglob(pattern)}


@pytest.mark.parametrize("install", [installs.from_a_wheel, installs.from_a_git_url])
@pytest.mark.sample(1)
def test_it_is_complete_and_finds_its_cpp_sources(tmp_path, install):
    site = install(tmp_path)
    package = site / "deepspeed_clean"

    assert contents(package, "*.py", "py.typed") == contents(installs.ROOT / "deepspeed_clean", "*.py", "py.typed")
    assert contents(package / "csrc", "*.*") == contents(installs.ROOT / "csrc", "*.*")
    program = "from deepspeed_clean.memory import native; print(native.SOURCES)"
    assert installs.run(site, sys.executable, "-c", program).stdout.strip() == str(package / "csrc")
    assert "check" in installs.run(site, site / "bin/deepspeed-clean", "--help").stdout
