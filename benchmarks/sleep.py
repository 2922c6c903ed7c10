"""Sleeping and waking, beside `offload_states`, torch_memory_saver and a copy to pinned memory. Needs a GPU."""

import argparse
import contextlib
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
        saver.retain_cpu_backup = True  # Otherwise each sleep pins its host memory anew.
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
    if way != "torch_memory_saver":
        engine.destroy(full=True, weights="discard")
    return (
        f"ZeRO-{stage}",
        f"`{way}`",
        f"{sleeps[0]:.2f}",
        f"{later:.3f} ({held / later / down:.0%})",
        f"{waking:.3f} ({held / waking / up:.0%})",
        f"{freed / MIB:,.0f} of {held / MIB:,.0f}",
        "-" if way == "torch_memory_saver" else f"{allocated / MIB:,.1f} / {reserved / MIB:,.0f}",
        f"{in_host / held:.3f}",
        f"{(sum(levels[-1]) - sum(levels[1])) / MIB:.1f} in {count}",
    )


def rows_of(size, cases):
    return [cycles(size, *case) for case in cases]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="1B")
    parser.add_argument("--stages", type=int, nargs="+", default=[3, 2])
    parser.add_argument("--peer", action="store_true", help="measure torch_memory_saver instead")
    parser.add_argument("--cycles", type=int, default=100, help="for the first row; the others get 4")
    arguments = parser.parse_args()
    if not ranks.HAS_GPU:
        raise SystemExit("This benchmark needs a CUDA device.")
    times = ("First sleep, s", "Later, s (of the link)", "Wake, s (of the link)")
    rows = [("Stage", "Way", *times, "MiB freed", "MiB allocated / reserved", "Host over state", "MiB of growth")]
    ways = ["torch_memory_saver"] if arguments.peer else ["sleep", "offload_states"]
    cases = [[stage, way, 4] for stage in arguments.stages for way in ways]
    cases[0][2] = arguments.cycles
    tables.save("sleep", rows + ranks.run(rows_of, arguments.size, cases)[0], "peer" * arguments.peer)


if __name__ == "__main__":
    main()
