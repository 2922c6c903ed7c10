"""Sleeping and waking, beside `offload_states`, torch_memory_saver and a copy to pinned memory. Needs a GPU."""

import argparse
import contextlib
import importlib.util
import statistics

import torch

import deepspeed_clean

from benchmarks import tables
from benchmarks.timing import bandwidth, seconds
from benchmarks.trials import SIZES, start
from rig import measure, ranks
from rig.measure import MIB


def cycles(size, stage, way, count):
    deepspeed_clean.patch()
    down, up = bandwidth("device", "pinned"), bandwidth("pinned", "device")
    with deepspeed_clean.asleep(small := start("tiny", stage, offload=False).engine):  # It may compile the helper.
        small.destroy(full=True, weights="discard")
    region = contextlib.nullcontext()
    if way == "torch_memory_saver":
        from torch_memory_saver import torch_memory_saver as saver

        saver.hook_mode = "torch"
        region = saver.region(enable_cpu_backup=True)
    with region:
        engine = start(size, stage, offload=False, fused_by_deepspeed=True).engine
    sleep, wake = {
        "sleep": (lambda: deepspeed_clean.sleep(engine), lambda: deepspeed_clean.wake(engine)),
        "offload_states": (lambda: (engine.offload_states(), torch.cuda.empty_cache()), engine.reload_states),
        "torch_memory_saver": (lambda: saver.pause(), lambda: saver.resume()),
    }[way]
    measure.settled()
    held, host, free = torch.cuda.memory_allocated(), measure.trimmed_rss(), torch.cuda.mem_get_info()[0]
    sleeps, wakes, levels = [], [], []
    for _ in range(count):
        sleeps.append(seconds(sleep))
        levels.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), measure.rss() - host))
        freed = torch.cuda.mem_get_info()[0] - free
        wakes.append(seconds(wake))
    later, waking = statistics.median(sleeps[1:]), statistics.median(wakes)
    allocated, reserved, in_host = levels[-1]
    return (
        f"{sleeps[0]:.2f}",
        f"{later:.3f} ({held / later / down:.0%})",
        f"{waking:.3f} ({held / waking / up:.0%})",
        f"{freed / MIB:,.0f} of {held / MIB:,.0f}",
        "-" if way == "torch_memory_saver" else f"{allocated / MIB:,.1f} / {reserved / MIB:,.0f}",
        f"{in_host / held:.3f}",
        f"{(sum(levels[-1]) - sum(levels[1])) / MIB:.1f} in {count}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="1B")
    parser.add_argument("--stages", type=int, nargs="+", default=[3, 2])
    parser.add_argument("--cycles", type=int, default=100, help="for the first stage; all else gets 4")
    arguments = parser.parse_args()
    if not ranks.HAS_GPU:
        raise SystemExit("This benchmark needs a CUDA device.")
    times = ("First sleep, s", "Later, s (of the link)", "Wake, s (of the link)")
    rows = [("Stage", "Way", *times, "MiB freed", "MiB allocated / reserved", "Host over state", "MiB of growth")]
    for stage in arguments.stages:
        is_first = stage == arguments.stages[0]
        peers = [
            "offload_states",
            *["torch_memory_saver"] * (is_first and bool(importlib.util.find_spec("torch_memory_saver"))),
        ]
        for way in ("sleep", *peers):
            count = arguments.cycles if is_first and way == "sleep" else 4
            rows.append((f"ZeRO-{stage}", f"`{way}`", *ranks.run(cycles, arguments.size, stage, way, count)[0]))
    tables.save("sleep", rows)


if __name__ == "__main__":
    main()
