"""Runs tests in DeepSpeed's layout on this project's ranks. test_patches.py copies this folder next to them."""

import inspect
import multiprocessing

import pytest
import torch._inductor.compile_fx  # noqa: F401 - each rank needs it, and inherits it from here

from rig import ranks

ranks._context = multiprocessing.get_context("spawn" if ranks.HAS_GPU else "fork")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    ranks.run(ranks.call, pyfuncitem.obj, arguments, ranks=pyfuncitem.instance.world_size)
    return True
