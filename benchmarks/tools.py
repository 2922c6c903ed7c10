"""MiB that each run of a training tool leaves. Run it with the Python of a stack in .stacks/ that has the tool."""

import importlib.util
import sys
import tempfile
from pathlib import Path

from benchmarks import tables
from rig import ranks, tools


def row(tool, function, *arguments, joining):
    cells = [tool]
    for stage in (2, 3):
        with tempfile.TemporaryDirectory() as folder:
            (levels,) = ranks.run(function, *arguments, stage, Path(folder), joining=joining)
        cells += (f"{mib:.2f}" for mib in reversed(tools.growth(levels)))
    return cells


def main():
    rows = [("MiB per run", "ZeRO-2, stock", "released", "ZeRO-3, stock", "released")]
    for tool, example in tools.EXAMPLE_OF.items():
        if importlib.util.find_spec(tool):
            rows.append(row(tool, tools.levels_of, example, joining=tools.as_a_launcher_would))
    if importlib.util.find_spec("ray"):
        rows.append(row("ray", tools.levels_with_ray, joining=tools.apart_from_the_network))
    tables.save("tools", rows, Path(sys.prefix).name)


if __name__ == "__main__":
    main()
