"""Compiling an extension once for all processes, whichever of them start together or get killed."""

import hashlib
import importlib.util
import os
import shutil
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from filelock import FileLock

_SECONDS_TO_WAIT = 600


def library_for(name: str, sources: Path) -> Path:
    """Where the extension is cached. Other sources, another PyTorch or another Python give another place."""
    digest = hashlib.sha256(f"{torch.__version__} {torch.version.git_version} {torch.version.cuda}".encode())
    for path in sorted(filter(Path.is_file, sources.iterdir())):
        digest.update(path.read_bytes())
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or Path(home, "torch_extensions")
    return Path(root, "deepspeed_clean", digest.hexdigest()[:16], name + sysconfig.get_config_var("EXT_SUFFIX"))


def load(name: str, library: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, library)
    if spec is None or spec.loader is None:
        raise ImportError(f"{library} is not an extension")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def build(name: str, sources: Path, **options: Any) -> ModuleType:
    """Load the extension, and compile it first if no process has yet. The options are `cpp_extension.load`'s."""
    library = library_for(name, sources)
    library.parent.mkdir(parents=True, exist_ok=True)
    # PyTorch's own lock is a file that a killed build leaves behind, and later ones wait for it for ever.
    # So each build has a fresh folder, under a lock that the kernel lets go of.
    with FileLock(library.with_suffix(".lock"), timeout=_SECONDS_TO_WAIT):
        if library.exists():
            return load(name, library)
        from torch.utils import cpp_extension  # It takes a moment, and looks for CUDA.

        for abandoned in library.parent.glob(f"{library.name}.building-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=f"{library.name}.building-", dir=library.parent) as folder, _ninja():
            files = [str(path) for path in sorted(sources.glob("*.cpp"))]
            module: ModuleType = cpp_extension.load(name, files, ["-O3"], build_directory=folder, **options)
            os.replace(str(module.__file__), library)
        return module


@contextmanager
def _ninja() -> Iterator[None]:
    """PyTorch looks for ninja on the PATH, where it is missing unless the environment is activated."""
    before = os.environ.get("PATH", "")
    os.environ["PATH"] = os.pathsep.join([before, sysconfig.get_path("scripts")])
    try:
        yield
    finally:
        os.environ["PATH"] = before
