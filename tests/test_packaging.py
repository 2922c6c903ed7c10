"""A wheel has what the package reads at run time."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_has_the_cpp_sources_and_the_startup_module(tmp_path):
    for name in ("csrc", "deepspeed_clean"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("pyproject.toml", "setup.py", "README.md", "MANIFEST.in"):
        shutil.copy(ROOT / name, tmp_path)
    program = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, capture_output=True)

    (wheel,) = tmp_path.glob("dist/*.whl")
    wanted = {f"csrc/{path.name}" for path in (ROOT / "csrc").iterdir()} | {"cli/startup/sitecustomize.py", "py.typed"}
    assert {f"deepspeed_clean/{name}" for name in wanted} <= set(zipfile.ZipFile(wheel).namelist())
