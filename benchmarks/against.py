"""The time of a teardown with this checkout, over that with another. The two take turns, each in fresh ranks."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import deepspeed_clean

from support import ranks
from support.training import Setup, device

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


def in_checkout(folder, count, repeats):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), os.environ["PYTHONPATH"]])}
    command = [sys.executable, __file__, str(folder), f"--ranks={count}", f"--repeats={repeats}", "--measure"]
    output = subprocess.run(command, env=environment, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="a folder with another version of the package")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--turns", type=int, default=2)
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        assert Path(deepspeed_clean.__file__).parents[1] == arguments.other
        print(json.dumps(ranks.run(measure, arguments.repeats, ranks=arguments.ranks)[0]))
        return
    os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, os.environ["PYTHONPATH"].split(os.pathsep)))
    folders = (Path(__file__).resolve().parents[1], arguments.other.resolve())
    turns = [
        [in_checkout(each, arguments.ranks, arguments.repeats) for each in folders] for _ in range(arguments.turns)
    ]
    for index, (stage, mode) in enumerate(CASES):
        ours, other = (statistics.median(t for turn in turns for t in turn[side][index]) for side in (0, 1))
        print(f"ZeRO-{stage}, {mode}: {ours * 1000:.0f} ms over {other * 1000:.0f} ms = {ours / other:.2f}")


if __name__ == "__main__":
    main()
