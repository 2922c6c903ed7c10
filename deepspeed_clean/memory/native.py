"""Finding the compiled helper of csrc/: installed with the package, cached, or built now."""

import contextlib
import functools
import importlib
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path
from types import ModuleType

import torch

from ..errors import OptionError
from . import building

_NAME = "_segments"
_PACKAGE = Path(__file__).parents[1]
# A wheel has the sources inside the package, and a checkout beside it.
SOURCES = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"


def helper(*, build: bool) -> ModuleType | str:
    """The helper, or the reason why there is none."""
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
        return building.load(_NAME, building.library_for(_NAME, SOURCES))
    return None


@functools.cache
def _built() -> ModuleType | str:
    """A failure is remembered too, so that this process does not try at every call."""
    if torch.version.cuda is None:
        return "this PyTorch has no CUDA"
    if (headers := _cuda_headers()) is None:
        return "the native helper needs the CUDA toolkit's headers; set CUDA_HOME to where they are"
    try:
        # It has no device code, so it needs neither nvcc nor the CUDA libraries.
        module = building.build(_NAME, SOURCES, extra_include_paths=[str(headers)], extra_ldflags=["-lc10_cuda"])
    except (ImportError, OSError, RuntimeError, subprocess.SubprocessError) as error:
        return f"the native helper, which needs a C++ compiler, did not build: {_gist(error)}"
    _existing.cache_clear()
    return module


def _gist(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return next((line for line in lines if "error:" in line or "not found" in line), lines[0])[:300]


@functools.cache
def storage_swapper() -> ModuleType:
    """For a PyTorch that cannot swap two storages' memory by itself."""
    try:
        return building.build("_swap", SOURCES / "swap")
    except (ImportError, OSError, RuntimeError, subprocess.SubprocessError) as error:
        raise OptionError(f"With this PyTorch, sleep needs a C++ compiler for its helper: {_gist(error)}.") from None


def _cuda_headers() -> Path | None:
    """PyTorch's own guess is the folder above nvcc's, which is wrong where nvcc is a link or a wrapper."""
    nvcc = shutil.which("nvcc")
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), nvcc and Path(nvcc).resolve().parents[1]]
    folders = [
        Path(home, below)
        for home in (*filter(None, homes), "/usr/local/cuda")
        for below in ("include", f"targets/{platform.machine()}-linux/include")
    ]
    return next((folder for folder in folders if (folder / "cuda_runtime.h").is_file()), None)
