"""Sleeping and waking, beside `offload_states`, torch_memory_saver and a copy to pinned memory. Needs a GPU."""

import argparse
import contextlib
import statistics

import psutil
import torch
import torch.distributed as dist

import deepspeed_clean

from benchmarks import tables
from benchmarks.timing import bandwidth, seconds
from benchmarks.trials import SIZES, start
from rig import gpu, measure, ranks
from rig.measure import MIB


def cycles(size, stage, way, count):
    deepspeed_clean.patch()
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
    down, up = bandwidth("device", "pinned"), bandwidth("pinned", "device")
    measure.settled()
    held, host, free = torch.cuda.memory_allocated(), psutil.virtual_memory().available, torch.cuda.mem_get_info()[0]
    sleeps, wakes, levels = [], [], []
    for _ in range(count):
        sleeps.append(seconds(sleep))
        allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        freed, in_host = torch.cuda.mem_get_info()[0] - free, host - psutil.virtual_memory().available
        levels.append((-freed, *psutil.Process().memory_info()[:2]))
        wakes.append(seconds(wake))
    later, waking = statistics.median(sleeps[1:]), statistics.median(wakes)
    growth = " / ".join(f"{(last - early) / MIB:.1f}" for early, last in zip(levels[1], levels[-1], strict=True))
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
        f"{growth} in {count}",
    )


def replays(size):
    """Whether a graph of the forward pass gives the model's bits. A graph cannot follow ZeRO-3's gathers."""
    run, (vocabulary, length) = start(size, 2, offload=False), SIZES[size][3:5]
    tokens = torch.randint(vocabulary, (1, length), device="cuda")
    # To make a mask itself, the model would wait for the GPU.
    mask = torch.ones(1, 1, length, length, dtype=torch.bool, device="cuda").tril()

    @torch.no_grad()
    def forward():
        return run.model.forward(tokens, attention_mask=mask, use_cache=False).logits

    def replayed(expected):
        logits.zero_()
        graph.replay()
        return "the model's bits" if logits.equal(expected) else "DIFFERENT"

    (graph, logits), first = gpu.captured(forward), forward()
    with deepspeed_clean.asleep(run.engine) as report:
        during = replayed(first)
    run.engine.backward(run.engine(tokens, labels=tokens).loss)
    run.engine.step()
    second = forward()
    assert not second.equal(first)
    return "ZeRO-2", f"{report.moved_bytes / MIB:,.0f}", during, replayed(second)


def left_in_driver():
    """What the driver counts for a rank, stage by stage."""
    from cuda.bindings import driver

    def note(title):
        measure.settled()
        rows.append((title, f"{gpu.in_driver() / MIB:,.0f}"))

    rows, stack = [("After", "MiB that the driver counts")], driver.CUlimit.CU_LIMIT_STACK_SIZE
    ones = torch.ones(8, device="cuda")
    note("One kernel")
    usual = driver.cuCtxGetLimit(stack)[1]
    dist.all_reduce(ones)
    note("One collective of NCCL")
    engine = start("100M", 3, offload=False).engine
    deepspeed_clean.sleep(engine)
    note("A step of ZeRO-3, and a sleep")
    driver.cuCtxSetLimit(stack, usual)
    note("Shrinking the threads' stacks, which kernels have grown")
    dist.destroy_process_group()
    note("Destroying the process groups")
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="1B")
    parser.add_argument("--stages", type=int, nargs="+", default=[3, 2])
    parser.add_argument("--peer", action="store_true", help="measure torch_memory_saver too")
    parser.add_argument("--driver", action="store_true", help="measure what stays in the driver instead")
    parser.add_argument("--graph", action="store_true", help="replay a CUDA graph instead")
    parser.add_argument("--cycles", type=int, default=100, help="for the first row; the others get 4")
    arguments = parser.parse_args()
    if not ranks.HAS_GPU:
        raise SystemExit("This benchmark needs a CUDA device.")
    if arguments.driver:
        tables.save("sleep-driver", ranks.run(left_in_driver, ranks=2)[0])
        return
    if arguments.graph:
        headings = "Stage", "MiB moved", "Replayed during the sleep", "After the wake and a further step"
        tables.save("sleep-graph", [headings, ranks.run(replays, arguments.size)[0]])
        return
    times = ("First sleep, s", "Later, s (of the link)", "Wake, s (of the link)")
    rows = [
        (
            "Stage",
            "Way",
            *times,
            "MiB freed",
            "MiB allocated / reserved",
            "Host over state",
            "MiB of growth: GPU / resident / addresses",
        )
    ]
    ways = ["sleep", "offload_states", *["torch_memory_saver"] * arguments.peer]
    cases = [[stage, way, 4] for stage in arguments.stages for way in ways]
    cases[0][2] = arguments.cycles
    tables.save("sleep", rows + [ranks.run(cycles, arguments.size, *case)[0] for case in cases])


if __name__ == "__main__":
    main()
