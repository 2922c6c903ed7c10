"""Ships csrc/ inside the package, and compiles it if DEEPSPEED_CLEAN_BUILD=1. The metadata is in pyproject.toml."""

import os
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithSources(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            self.copy_tree("csrc", str(Path(self.build_lib, "deepspeed_clean", "csrc")))


commands: dict[str, type] = {"build_py": BuildWithSources}
extensions = []
if os.environ.get("DEEPSPEED_CLEAN_BUILD") == "1":
    try:
        from torch.utils.cpp_extension import BuildExtension, CUDAExtension
    except ImportError:
        raise SystemExit("DEEPSPEED_CLEAN_BUILD=1 needs your own PyTorch: pass --no-build-isolation to pip.") from None
    commands["build_ext"] = BuildExtension
    extensions.append(CUDAExtension("deepspeed_clean._segments", ["csrc/binding.cpp"], extra_compile_args=["-O3"]))

setup(cmdclass=commands, ext_modules=extensions)
