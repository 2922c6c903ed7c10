"""The time of a teardown with this checkout, over that with another commit. The two take turns, in fresh ranks."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

import deepspeed_clean

from benchmarks import tables
from rig import ranks
from rig.training import Setup, device

ROOT = Path(__file__).resolve().parents[1]
CASES = [(2, "device"), (3, "cpu"), (3, "device"), (3, "discard")]
SIZES = {"width": 2048, "depth": 64} if ranks.HAS_GPU else {"width": 512, "depth": 16}


def measure(repeats):
    deepspeed_clean.patch()
    times = []
    for stage, mode in CASES:
        times.append([])
        for _ in range(repeats + 1):
            with device():  # Much quicker than on the host.
                model = Setup(stage).model(**SIZES)
            run = Setup(stage).trained(model, steps=1)
            if ranks.HAS_GPU:
                torch.cuda.synchronize()
            dist.barrier()
            started = time.perf_counter()
            run.engine.destroy(full=True, weights=mode)
            times[-1].append(time.perf_counter() - started)
    return [each[1:] for each in times]


@contextlib.contextmanager
def checkout(commit):
    """A folder with the package as it was then. On a machine without the history, give it a folder of that name."""
    if Path(commit).is_dir():
        yield str(Path(commit).resolve())
        return
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit, "deepspeed_clean", "csrc"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield folder


def in_checkout(folder, count, repeats):
    """The folder comes first on the path, as the working directory, and this checkout's rig after it."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", __spec__.name, "", f"--ranks={count}", f"--repeats={repeats}", "--measure"]
    output = subprocess.run(command, env=environment, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def ratios(other, count, repeats, turns):
    times = [[in_checkout(folder, count, repeats) for folder in (ROOT, other)] for _ in range(turns)]
    for index in range(len(CASES)):
        ours, theirs = (statistics.median(t for turn in times for t in turn[side][index]) for side in (0, 1))
        yield f"{ours * 1000:.0f} / {theirs * 1000:.0f} = {ours / theirs:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="the one to compare with")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--turns", type=int, default=2)
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        assert Path(deepspeed_clean.__file__).parents[1] == Path.cwd()
        print(json.dumps(ranks.run(measure, arguments.repeats, ranks=arguments.ranks[0])[0]))
        return
    with checkout(arguments.commit) as other:
        columns = [list(ratios(other, count, arguments.repeats, arguments.turns)) for count in arguments.ranks]
    names = [f'ZeRO-{stage}, `"{mode}"`' for stage, mode in CASES]
    tables.save("against", [("ms", *(f"{n} rank(s)" for n in arguments.ranks)), *zip(names, *columns, strict=True)])


if __name__ == "__main__":
    main()
