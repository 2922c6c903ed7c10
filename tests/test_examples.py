"""The scripts in examples/ do what they say."""

import contextlib
import io
import re
import runpy
import sys
from pathlib import Path

import pytest

from support import measure
from support.setups import one_and_two_ranks

EXAMPLES = Path(__file__).parents[1] / "examples"


def output_of(name, *arguments):
    sys.argv = [name, *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return output.getvalue()


@pytest.mark.parametrize("stage", ["1", "2", "3"])
def test_the_sweep_is_flat_only_with_the_patch(ranks, stage):
    def growth(*arguments):
        start = measure.settled()
        output = output_of("sweep_without_destroy.py", "--stage", stage, *arguments)
        return (measure.settled() - start) / output.count("after trial") / measure.MIB

    growth("--trials=1", "--no-patch")
    assert growth("--trials=1", "--no-patch") > 10
    growth("--trials=1")
    assert growth("--trials=3") < 1  # Over so few engines, PyTorch's flight recorder is still filling.


@one_and_two_ranks
def test_each_lora_edit_is_merged_into_the_model(ranks):
    losses = re.findall(r"loss ([\d.]+) -> ([\d.]+)", output_of("lora_zero3.py"))
    assert len(losses) == 3
    assert all(float(after) < float(before) / 2 for before, after in losses)
