"""The `deepspeed_clean` marker, in real pytest runs."""

from pathlib import Path

import pytest

HERE = Path(__file__).parent


def outcomes(path):
    """Runs a file's tests. Returns the text of each one's failure, or None."""
    found = {}

    class Recorder:
        def pytest_runtest_logreport(self, report):
            name = report.nodeid.rpartition("::")[2]
            found[name] = found.get(name) or (report.longreprtext if report.failed else None)

    pytest.main([str(path), "--strict-markers", "--noconftest", "-p", "no:cacheprovider"], plugins=[Recorder()])
    return found


def test_only_marked_tests_that_leave_memory_fail(ranks):
    found = outcomes(HERE / "marked_suite.py")

    failed = {name: text for name, text in found.items() if text}
    assert len(found) == 11
    assert "left 4.0 MiB in tensors; the limit is 1.0 MiB" in failed.pop("test_leaks_a_tensor")
    assert "torch.float32" in failed.pop("test_leaks_optimizer_state")
    assert "its own error" in failed.pop("test_fails_by_itself")
    assert "only the keywords limit_mib" in failed.pop("test_misspells_an_option")
    assert not failed, failed


def test_the_example_passes(ranks):
    found = outcomes(HERE.parent / "examples" / "pytest_marker.py")
    assert list(found.values()) == [None, None], found
