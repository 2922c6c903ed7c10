"""Installing the package outside the checkout. Its dependencies are those of this environment."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PIP = (sys.executable, "-m", "pip", "--quiet")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")


def from_a_wheel(folder):
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, _copy_of_the_project(folder)], check=True)
    return _install(*folder.glob("*.whl"), folder)


def from_a_git_url(folder):
    project = _copy_of_the_project(folder)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "A copy"]):
        subprocess.run([*git, *arguments], cwd=project, check=True)
    return _install(f"git+{project.as_uri()}", folder)


def run(site, *command, **environment):
    """Run a command with that installation, away from the checkout."""
    paths = os.pathsep.join([str(site), *filter(None, [os.environ.get("PYTHONPATH")])])
    variables = os.environ | environment | {"PYTHONPATH": paths}
    return subprocess.run(command, cwd=site.parent, env=variables, capture_output=True, text=True)


def _copy_of_the_project(folder):
    project = folder / "project"
    for name in ("csrc", "deepspeed_clean"):
        shutil.copytree(ROOT / name, project / name)
    for name in ("pyproject.toml", "setup.py", "README.md", "MANIFEST.in", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, project)
    return project


def _install(source, folder):
    subprocess.run([*PIP, "install", *OFFLINE, "--no-compile", "--target", folder / "site", source], check=True)
    shutil.rmtree(folder / "project")
    return folder / "site"
