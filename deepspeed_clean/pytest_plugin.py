"""The `deepspeed_clean` marker, which releases a test's engines and fails the test if it leaves memory.

pytest loads this for every project, so nothing heavy is imported until a marked test runs.
"""

from collections.abc import Generator, Iterator
from typing import Any

import pytest

import deepspeed_clean

from .reports import format_bytes

_MARKER = "deepspeed_clean"
_DEFAULTS = {"limit_mib": 1, "weights": "auto", "timeout": 600}
_SHOWN = 5


def pytest_configure(config: pytest.Config) -> None:
    signature = ", ".join(f"{name}={value!r}" for name, value in _DEFAULTS.items())
    summary = "release the test's DeepSpeed engines, and fail it if it leaves tensors behind"
    config.addinivalue_line("markers", f"{_MARKER}({signature}): {summary}")


def _settings(item: pytest.Item) -> dict[str, Any] | None:
    if (marker := item.get_closest_marker(_MARKER)) is None:
        return None
    if marker.args or marker.kwargs.keys() - _DEFAULTS.keys():
        pytest.fail(f"The {_MARKER} marker takes only the keywords {', '.join(_DEFAULTS)}.", pytrace=False)
    settings: dict[str, object] = {**_DEFAULTS, **marker.kwargs}
    limit = settings["limit_mib"]
    if isinstance(limit, bool) or not isinstance(limit, (int, float)) or not limit >= 0:
        pytest.fail(f"limit_mib must be a number of at least 0, not {limit!r}.", pytrace=False)
    return settings


@pytest.fixture(autouse=True)
def _deepspeed_clean_fixture_engines(request: pytest.FixtureRequest) -> Iterator[None]:
    """Release the engines that a marked test's own fixtures make. Those of a wider scope are made before this."""
    if (settings := _settings(request.node)) is None:
        yield
    else:
        with deepspeed_clean.scope(weights=settings["weights"], timeout=settings["timeout"]):
            yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    if (settings := _settings(item)) is None:
        return (yield)
    scope = deepspeed_clean.scope(weights=settings["weights"], timeout=settings["timeout"])
    from .diagnose.leftovers import Baseline

    baseline = Baseline()
    with scope:
        yield
    left = baseline.leftovers()
    total, limit = sum(nbytes for _, nbytes in left), settings["limit_mib"] * 2**20
    if total > limit:
        lines = [f"The test left {format_bytes(total)} in tensors; the limit is {format_bytes(limit)}."]
        lines += [f"  {format_bytes(nbytes)}: {name}" for name, nbytes in left[:_SHOWN]]
        if rest := left[_SHOWN:]:
            lines.append(f"  {format_bytes(sum(nbytes for _, nbytes in rest))}: {len(rest)} more")
        pytest.fail("\n".join(lines), pytrace=False)
    return None
