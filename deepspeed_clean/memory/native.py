"""Finding the compiled helper of csrc/: installed with the package, cached, or built now."""

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from filelock import FileLock

from ..errors import OptionError

_NAME = "_segments"
_PACKAGE = Path(__file__).parents[1]
# A wheel has the sources inside the package, and a checkout beside it.
SOURCES = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"

_SECONDS_TO_WAIT = 600


def helper(*, build: bool) -> ModuleType | str:
    """Return the helper, or the reason why there is none."""
    if os.environ.get("DEEPSPEED_CLEAN_NATIVE") == "0":
        return "DEEPSPEED_CLEAN_NATIVE=0 switches the native helper off"
    return _existing() or (_built() if build else "the native helper has not been built")


@functools.cache
def _existing() -> ModuleType | None:
    with contextlib.suppress(ImportError):  # Not built at install, or for a PyTorch that has been replaced since.
        installed = importlib.import_module(f"{_PACKAGE.name}.{_NAME}")
        if installed.torch_version == tuple(map(int, re.findall(r"\d+", torch.__version__)[:3])):
            return installed
    with contextlib.suppress(ImportError, OSError):
        return load(_NAME, library_for(_NAME, SOURCES))
    return None


@functools.cache
def _built() -> ModuleType | str:
    """Build the helper. A failure is remembered too, so that this process does not try at every call."""
    if torch.version.cuda is None:
        return "this PyTorch has no CUDA"
    if (headers := _cuda_headers()) is None:
        return "the native helper needs the CUDA toolkit's headers; set CUDA_HOME to where they are"
    try:
        # It has no device code, so it needs neither nvcc nor the CUDA libraries.
        module = build(_NAME, SOURCES, extra_include_paths=[str(headers)], extra_ldflags=["-lc10_cuda"])
    except (ImportError, OSError, RuntimeError, subprocess.SubprocessError) as error:
        return f"the native helper, which needs a C++ compiler, did not build: {_gist(error)}"
    _existing.cache_clear()
    return module


def _gist(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return next((line for line in lines if "error:" in line or "not found" in line), lines[0])[:300]


@functools.cache
def storage_swapper() -> ModuleType:
    """Return the helper for a PyTorch that cannot swap two storages' memory by itself."""
    return _for_sleep("swap")


@functools.cache
def pool_helper() -> ModuleType:
    """Return the helper that gives a GPU's addresses back to PyTorch's allocator."""
    return _for_sleep("pool")


def _for_sleep(name: str) -> ModuleType:
    try:
        return build(f"_{name}", SOURCES / name)
    except (ImportError, OSError, RuntimeError, subprocess.SubprocessError) as error:
        raise OptionError(f"Sleep needs a C++ compiler here, for a small helper: {_gist(error)}.") from None


def _cuda_headers() -> Path | None:
    """Find the CUDA toolkit's headers.

    PyTorch's own guess is the folder above nvcc's, which is wrong where nvcc is a link or a wrapper.
    """
    nvcc = shutil.which("nvcc")
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), nvcc and Path(nvcc).resolve().parents[1]]
    folders = [
        Path(home, below)
        for home in (*filter(None, homes), "/usr/local/cuda")
        for below in ("include", f"targets/{platform.machine()}-linux/include")
    ]
    return next((folder for folder in folders if (folder / "cuda_runtime.h").is_file()), None)


def library_for(name: str, sources: Path) -> Path:
    """Return where the extension is cached. Other sources, another PyTorch or another Python give another place."""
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
    """Put ninja on the PATH, where PyTorch looks for it. It is missing unless the environment is activated."""
    before = os.environ.get("PATH", "")
    os.environ["PATH"] = os.pathsep.join([before, sysconfig.get_path("scripts")])
    try:
        yield
    finally:
        os.environ["PATH"] = before
