"""Weights out of a running ZeRO-3 engine on two ranks, beside DeepSpeed's own ways and the disk's speed."""

import argparse
import collections
import os
import statistics
import tempfile
from pathlib import Path

import deepspeed
import torch.distributed as dist

import deepspeed_clean

from benchmarks import tables
from benchmarks.timing import seconds
from benchmarks.trials import SIZES, start
from rig import ranks
from rig.moving import peak_of_streaming
from rig.training import device


def usual_loop(model, on):
    """As TRL hands weights to vLLM. It copies nothing on the device, so a tensor is valid only inside its block."""
    for param in model.parameters():
        with deepspeed.zero.GatheredParameters([param]):
            param.data.to(on)


def stream(model, on):
    collections.deque(deepspeed_clean.iter_weights(model, device=on), maxlen=0)


def write_and_flush(path, block, count):
    if dist.get_rank() == 0:
        with open(path, "wb") as file:
            file.writelines([block] * count)
            os.fsync(file.fileno())


def medians(size, repeats, folder):
    engine = start(size, stage=3, offload=False, stage3_gather_16bit_weights_on_model_save=True).engine
    deepspeed_clean.patch()
    nbytes = sum(param.ds_numel * param.element_size() for param in engine.parameters())
    block = os.urandom(2**20)
    times = collections.defaultdict(list)
    for number in range(repeats + 1):
        files = Path(folder, str(number))
        ways = {
            "loop, device": lambda: usual_loop(engine.module, device()),
            "stream, device": lambda: stream(engine, device()),
            "loop, host": lambda: usual_loop(engine.module, "cpu"),
            "stream, host": lambda: stream(engine, "cpu"),
            "save_16bit_model": lambda files=files: engine.save_16bit_model(files),
            "save_weights": lambda files=files: deepspeed_clean.save_weights(engine, files / "ours"),
            "disk": lambda files=files: write_and_flush(files / "raw", block, nbytes // len(block)),
        }
        for name, way in ways.items():
            times[name].append(seconds(way))
            for path in files.rglob("*.*") if dist.get_rank() == 0 else ():
                path.unlink()  # So that what the kernel has yet to write does not slow the next.
    return nbytes, {name: statistics.median(found[1:]) for name, found in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="1B" if ranks.HAS_GPU else "100M")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        nbytes, times = ranks.run(medians, arguments.size, arguments.repeats, folder, ranks=2)[0]
    pairs = [
        ("iter_weights", "stream, device", "GatheredParameters loop", "loop, device"),
        *[("iter_weights, to the host", "stream, host", "The loop, with .cpu()", "loop, host")] * ranks.HAS_GPU,
        ("save_weights", "save_weights", "save_16bit_model", "save_16bit_model"),
        ("save_weights", "save_weights", "One write and fsync", "disk"),
    ]
    rows = [(f"{nbytes / 2**20:,.0f} MiB", "Seconds", "Beside", "Seconds", "Times as fast")]
    for title, ours, other_title, other in pairs:
        rows.append(
            (title, f"{times[ours]:.2f}", other_title, f"{times[other]:.2f}", f"{times[other] / times[ours]:.2f}")
        )
    tables.save("live-weights", rows)
    if ranks.HAS_GPU:
        return

    rows = [("Layers", "MiB streamed", "Peak MiB on a rank")]
    for layers in (100, 1000):
        totals, peaks, _ = zip(*ranks.run(peak_of_streaming, layers, ranks=2), strict=True)
        rows.append((layers, f"{totals[0]:,.0f}", f"{max(peaks):.0f}"))
    tables.save("streaming-peak", rows)


if __name__ == "__main__":
    main()
