"""The build happens once, whichever processes start together or get killed."""

import contextlib
import multiprocessing
import os
import signal
import time

import pytest

from deepspeed_clean.memory import native

from rig import ranks as runner

SOURCE = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tiny", "%s"};
PyMODINIT_FUNC PyInit_tiny() { return PyModule_Create(&definition); }
"""
# A compiler that records its runs, and stalls while the file `stall` exists.
COMPILER = """#!/bin/sh
case "$*" in *" -c "*) echo $$ >> {folder}/runs; while [ -e {folder}/stall ]; do sleep 0.05; done;; esac
exec g++ "$@"
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "sources").mkdir()
    (tmp_path / "sources" / "tiny.cpp").write_text(SOURCE % "first")
    (tmp_path / "g++").write_text(COMPILER.format(folder=tmp_path))
    (tmp_path / "g++").chmod(0o755)
    return tmp_path


def build(folder):
    os.environ.update(TORCH_EXTENSIONS_DIR=str(folder / "cache"), CXX=str(folder / "g++"))
    return native.build("tiny", folder / "sources").__doc__


def runs(folder):
    return len((folder / "runs").read_text().split()) if (folder / "runs").exists() else 0


def test_ranks_that_start_together_compile_once_until_the_sources_change(folder):
    assert runner.run(build, folder, ranks=2) == ["first", "first"]
    assert runner.run(build, folder) == ["first"]
    assert runs(folder) == 1
    (folder / "sources" / "tiny.cpp").write_text(SOURCE % "second")
    assert runner.run(build, folder) == ["second"]


def test_a_killed_build_does_not_block_the_next(folder):
    (folder / "stall").touch()
    process = multiprocessing.get_context("forkserver").Process(target=build, args=(folder,))
    process.start()
    while not runs(folder) and process.is_alive():
        time.sleep(0.05)
    process.kill()
    process.join()
    with contextlib.suppress(ProcessLookupError):
        os.kill(int((folder / "runs").read_text()), signal.SIGKILL)
    (folder / "stall").unlink()
    assert list(folder.glob("cache/**/lock"))

    assert runner.run(build, folder) == ["first"]
    assert not list(folder.glob("cache/**/*.building-*"))


def test_a_failed_build_leaves_nothing_in_the_cache(ranks, folder):
    (folder / "sources" / "tiny.cpp").write_text("not C++")
    with pytest.raises(RuntimeError, match="error"):
        build(folder)
    assert not list(folder.glob("cache/**/*.so*"))


def test_without_a_helper_there_is_a_reason(ranks, tmp_path):
    os.environ.update(TORCH_EXTENSIONS_DIR=str(tmp_path), CXX="no-such-compiler")
    assert native.helper(build=False) == "the native helper has not been built"
    assert native.helper(build=True).startswith(
        ("this PyTorch has no CUDA", "the native helper needs", "the native helper, which")
    )
    os.environ["DEEPSPEED_CLEAN_NATIVE"] = "0"
    assert "switches" in native.helper(build=True)
