"""The real LLaMA-Factory, ms-swift, sentence-transformers and Ray Tune. Each is in one of the stacks in stacks/."""

import importlib.util

import pytest

from rig import ranks as runner
from rig import tools
from rig.setups import one_and_two_ranks, zero2_and_zero3


def needs(package):
    return pytest.mark.skipif(importlib.util.find_spec(package) is None, reason=f"needs {package}")


@pytest.fixture
def joining():
    return tools.as_a_launcher_would


@pytest.mark.parametrize("example", [pytest.param(name, marks=needs(tool)) for tool, name in tools.EXAMPLE_OF.items()])
@zero2_and_zero3
@one_and_two_ranks
def test_runs_in_one_process_leave_nothing_and_do_not_affect_each_other(ranks, joining, stage, example, tmp_path):
    released, unreleased = tools.growth(tools.levels_of(example, stage, tmp_path))
    assert released < 1 and unreleased > 5
    assert all(map(tools.is_same, *(tools.saved_weights(tmp_path / name) for name in ("first", "again"))))


@needs("ray")
@zero2_and_zero3
def test_ray_tunes_trials_in_one_actor(stage, tmp_path):
    (levels,) = runner.run(tools.levels_with_ray, stage, tmp_path, joining=tools.apart_from_the_network)
    released, unreleased = tools.growth(levels)
    assert released < 1 and unreleased > 5
    assert len(tools.saved_weights(tmp_path)) == 3
