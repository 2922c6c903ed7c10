"""A test that takes the `ranks` fixture runs in that many fresh processes: one, unless it is parametrized.

If it also takes `joining`, that function makes the process group.

Of a test's cases, a part runs that has every pair of values. `@pytest.mark.sample(n)` runs only n of those.
"""

import inspect

import pytest

from rig import matrix
from rig import ranks as runner


@pytest.fixture
def ranks():
    return 1


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "ranks" not in pyfuncitem.fixturenames:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    joining = pyfuncitem.funcargs.get("joining")
    runner.run(runner.call, pyfuncitem.obj, arguments, ranks=pyfuncitem.funcargs["ranks"], joining=joining)
    return True


def pytest_addoption(parser):
    parser.addoption("--all-cases", action="store_true", help="run every case of each parametrized test")
    parser.addoption("--one-case", action="store_true", help="run only the last case of each parametrized test")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        count = getattr(getattr(item, "callspec", None), "params", {}).get("ranks", 1)
        if count > 1:
            item.add_marker("several_ranks")
    yield  # -k and -m choose first.
    if config.getoption("one_case"):
        items[:] = {item.nodeid.partition("[")[0]: item for item in items}.values()
    elif not config.getoption("all_cases"):
        items[:] = matrix.covering(items)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not runner.HAS_GPU:
        pytest.skip("needs a CUDA device")
