"""csrc/binding.cpp runs only on a GPU, but PyTorch's CPU build has the headers to compile it against."""

import importlib.metadata
import subprocess
import sysconfig

from torch.utils import cpp_extension

from deepspeed_clean.memory import native


def test_it_compiles_against_pytorchs_headers():
    cuda = next(path for path in importlib.metadata.files("nvidia-cuda-runtime") if path.name == "cuda_runtime.h")
    folders = [*cpp_extension.include_paths(), cuda.locate().parent, sysconfig.get_path("include")]
    # Only a CUDA build of PyTorch has the header that CMake would write, and that header is for Windows.
    flags = ["-std=c++20", "-fsyntax-only", "-Wall", "-Wextra", "-Werror", "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"]
    command = ["g++", *flags, *(f"-isystem{folder}" for folder in folders), native.SOURCES / "binding.cpp"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
