"""Runs tests in DeepSpeed's layout on this project's ranks. test_patches.py copies this folder next to them."""

import inspect
import multiprocessing
import os

import pytest
import torch._inductor.compile_fx  # noqa: F401 - each rank needs it, and inherits it from here
from deepspeed.ops.op_builder.builder import OpBuilder

from rig import cpu_info, ranks  # noqa: F401 - and so it inherits that

ranks._context = multiprocessing.get_context("spawn" if ranks.HAS_GPU else "fork")
# The series changes no operator. From the copy's own sources, each would be compiled again for minutes.
OpBuilder.deepspeed_src_path = lambda _, path: os.path.join(os.environ["INSTALLED_DEEPSPEED"], "ops", path)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    ranks.run(ranks.call, pyfuncitem.obj, arguments, ranks=pyfuncitem.instance.world_size)
    return True
