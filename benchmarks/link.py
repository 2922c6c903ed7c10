"""Moving a ZeRO-3 engine's weights on one rank, as shares of what the link, or on a CPU a plain copy, can do."""

import argparse
import collections
import os
import shutil
import statistics
import tempfile
from pathlib import Path

import deepspeed

import deepspeed_clean

from benchmarks import tables
from benchmarks.live_weights import stream, write_and_flush
from benchmarks.timing import bandwidth, seconds
from benchmarks.trials import SIZES, config_for, llama, start
from rig import ranks
from rig.training import device


def measure(size, repeats, folder):
    deepspeed_clean.patch()
    engine = start(size, stage=3, offload=False).engine
    other = deepspeed.initialize(model=llama(size), config=config_for(size, 3, False))[0]  # It has no optimizer.
    nbytes, block = sum(param.ds_numel * param.element_size() for param in engine.parameters()), os.urandom(2**20)
    link, points = bandwidth("device", "pinned" if ranks.HAS_GPU else "device"), []
    first_snapshot = seconds(lambda: points.append(deepspeed_clean.snapshot(engine)))
    state = points.pop().nbytes
    times = collections.defaultdict(list)
    for number in range(repeats):
        files = Path(folder, str(number))
        for name, way in {
            "to the host": lambda: stream(engine, "cpu"),
            "on the device": lambda: stream(other, device()),
            "save": lambda files=files: deepspeed_clean.save_weights(engine, files),
            "disk": lambda files=files: write_and_flush(files / "raw", block, nbytes // len(block)),
            "load": lambda files=files: deepspeed_clean.load_weights(engine, files),
            "load a stream": lambda: deepspeed_clean.load_weights(engine, deepspeed_clean.iter_weights(other)),
        }.items():
            times[name].append(seconds(way))
        shutil.rmtree(files)
    took = {name: statistics.median(found) for name, found in times.items()}

    def of_link(title, moved, time):
        return title, f"{time:.3f}", f"{moved / link / time:.0%} of the link"

    def over(title, ours, theirs, what):
        return title, f"{took[ours]:.3f}", f"{took[ours] / took[theirs]:.1f} times {what}"

    return [
        (f"{nbytes / 2**20:,.0f} MiB of weights, at {link / 2**30:.0f} GiB/s", "Seconds", "That is"),
        of_link('`iter_weights(device="cpu")`', nbytes, took["to the host"]),
        of_link("`load_weights` from safetensors in the page cache", nbytes, took["load"]),
        over("`load_weights` from another engine's stream", "load a stream", "on the device", "the stream alone"),
        over("`save_weights`", "save", "disk", "a write and flush"),
        of_link("The first `snapshot`", state, first_snapshot),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="2.8B" if ranks.HAS_GPU else "100M")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tables.save("link", ranks.run(measure, arguments.size, arguments.repeats, folder)[0])


if __name__ == "__main__":
    main()
