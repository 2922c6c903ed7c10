"""Full teardown beside the stock recipe, accelerate's `free_memory`, and a fresh process for each trial.

Each method runs the same trials, one after the other in one process. The raw figures and two plots go to `--out`.
"""

import argparse
import gc
import json
import os
import platform
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import deepspeed
import torch

import deepspeed_clean
from deepspeed_clean.teardown import runner

from benchmarks import plots, tables, trials
from rig import measure, ranks

SETUPS = {f"zero{stage}": (stage, False) for stage in range(4)}
SETUPS |= {f"zero{stage}-offload": (stage, True) for stage in (1, 2, 3)}
FRESH = "fresh process"


def readings():
    used = {"heap": measure.heap(), "rss": measure.rss(), "pinned": measure.pinned()}
    if ranks.HAS_GPU:
        free, total = torch.cuda.mem_get_info()
        used |= {"allocated": torch.cuda.memory_allocated(), "reserved": torch.cuda.memory_reserved()}
        used["driver"] = total - free
    return used


def peak_rss():
    """Since the last call."""
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    Path("/proc/self/clear_refs").write_text("5")
    return int(peak.split()[1]) * 1024


@contextmanager
def timed_steps():
    """Yields the seconds that each named step takes, in each full teardown inside the block."""
    seconds, run_steps = defaultdict(list), runner._run_steps

    def timed(name, step):
        started = time.perf_counter()
        step()
        seconds[name].append(time.perf_counter() - started)

    def run_timed(steps):
        return run_steps({name: partial(timed, name, step) for name, step in steps.items()})

    with mock.patch.object(runner, "_run_steps", run_timed):
        yield seconds


def end(handles, method):
    """Returns the seconds, and how far memory rose meanwhile: allocated on a GPU, and resident."""
    if ranks.HAS_GPU:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    peak_rss()
    allocated, rss, started = torch.cuda.memory_allocated(), measure.rss(), time.perf_counter()
    trials.METHODS[method](handles)
    seconds = time.perf_counter() - started
    return seconds, {"allocated": torch.cuda.max_memory_allocated() - allocated, "rss": max(peak_rss() - rss, 0)}


def in_this_process(arguments, setup, method):
    if method.startswith("full"):
        deepspeed_clean.patch()
    accelerator = trials.accelerator_for(arguments.size, *SETUPS[setup]) if method == "free_memory" else None
    measure.settled()
    measure.trimmed_rss()
    start, cycles, ends, handles, total = readings(), [], [], None, 0
    with timed_steps() as steps:
        for _ in range(arguments.trials):
            started = time.perf_counter()
            del handles
            handles = trials.start(arguments.size, *SETUPS[setup], accelerator)
            ends.append(end(handles, method))
            total += time.perf_counter() - started
            cycles.append({name: nbytes - start[name] for name, nbytes in readings().items()})
    del handles
    trials.clean_up(accelerator)
    return {
        "left": cycles,
        "peak": {name: max(peak[name] for _, peak in ends) for name in ("allocated", "rss")},
        "seconds": statistics.median(seconds for seconds, _ in ends),
        "steps": {name: statistics.median(seconds) for name, seconds in steps.items()},
        "trials_per_minute": 60 * arguments.trials / total,
    }


def in_a_fresh_process(arguments, setup):
    """It leaves nothing, not even the model. Its teardown is the time from the end of training to its exit."""
    started = time.time()
    command = [sys.executable, "-m", __spec__.name, "--one-trial", "--size", arguments.size, "--setups", setup]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ended, trained = time.time(), float(output.rpartition("trained at ")[2].split()[0])
    rate = 60 / (ended - started)
    return {"left": [], "peak": {}, "seconds": ended - trained, "steps": {}, "trials_per_minute": rate}


def show(result):
    left = ", ".join(f"{name} {n / measure.MIB:,.0f}" for last in result["left"][-1:] for name, n in last.items())
    peak = ", ".join(f"{name} +{nbytes / measure.MIB:,.0f}" for name, nbytes in result["peak"].items())
    print(
        f"{result['setup']} | {result['method']} | {1000 * result['seconds']:,.0f} ms | "
        f"{result['trials_per_minute']:.1f} trials a minute | MiB left: {left} | peak: {peak}",
        flush=True,
    )
    if slowest := sorted(result["steps"].items(), key=lambda item: -item[1])[:3]:
        print("  slowest steps:", ", ".join(f"{name} {1000 * seconds:,.0f} ms" for name, seconds in slowest))


def label(setup):
    return setup.replace("zero", "ZeRO-").replace("-offload", ", offload")


def left(result, *names):
    return "; ".join(f"{round(result['left'][-1][name] / measure.MIB):,}" for name in names)


def save_tables(results):
    """With offload a GPU's memory is not the question, so those setups get a table of their own there."""
    release = deepspeed.__version__
    pinned = [each for each in results if ranks.HAS_GPU and SETUPS[each["setup"]][1]]
    if pinned:
        rows = [("", "Method", "MiB pinned", "RSS", "ms", "Of that, returning host memory", "Trials a minute")]
        for each in filter(lambda each: each["left"], pinned):
            returning = each["steps"].get("return host memory")
            times = f"{1000 * each['seconds']:,.0f}", f"{1000 * returning:,.0f}" if returning else ""
            sizes = left(each, "pinned"), left(each, "rss")
            rows.append((label(each["setup"]), each["method"], *sizes, *times, f"{each['trials_per_minute']:.1f}"))
        tables.save("offload", rows, release)
    by_setup = defaultdict(dict)
    for each in results:
        if each not in pinned:
            by_setup[label(each["setup"])][each["method"]] = each
    if not by_setup:
        return
    methods = list(next(iter(by_setup.values())))
    kept = [method for method in methods if method != FRESH]
    counters = ("allocated", "reserved") if ranks.HAS_GPU else ("heap", "rss")
    rows = [(setup, *(left(row[method], *counters) for method in kept)) for setup, row in by_setup.items()]
    tables.save("left", [(f"MiB: {'; '.join(counters)}", *kept), *rows], release)
    rows = [("ms; trials a minute", *methods, "full / stock, dropped")]
    for setup, row in by_setup.items():
        cells = (f"{1000 * each['seconds']:,.0f}; {each['trials_per_minute']:.1f}" for each in row.values())
        is_compared = {"full", "stock, dropped"} <= row.keys()
        ratio = f"{row['full']['seconds'] / row['stock, dropped']['seconds']:.2f}" if is_compared else ""
        rows.append((setup, *cells, ratio))
    tables.save("time", rows, release)


def parse():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", choices=trials.SIZES, default="1B" if ranks.HAS_GPU else "10M")
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--methods", nargs="+", choices=[*trials.METHODS, FRESH], default=[*trials.METHODS, FRESH])
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("build/compare"))
    parser.add_argument("--one-trial", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def compare(arguments):
    summary = {
        "hardware": tables.hardware(),
        "versions": {
            "python": platform.python_version(),
            "torch": torch.__version__,
            "deepspeed": deepspeed.__version__,
        },
        "size": arguments.size,
        "command": shlex.join(sys.argv),
        "results": [],
    }
    arguments.out.mkdir(parents=True, exist_ok=True)
    for setup in arguments.setups:
        # Loads what loads on first use. Without offload it also has the real size, for the kernels.
        warm = trials.start("tiny" if SETUPS[setup][1] else arguments.size, *SETUPS[setup])
        deepspeed_clean.release(warm.engine, weights="discard")
        for method in arguments.methods:
            fresh = method == FRESH
            result = in_a_fresh_process(arguments, setup) if fresh else in_this_process(arguments, setup, method)
            summary["results"].append(result := {"setup": setup, "method": method, **result})
            show(result)
            (arguments.out / "results.json").write_text(json.dumps(summary, indent=1))
    plots.draw(summary, arguments.out)
    save_tables(summary["results"])


def main():
    arguments = parse()
    with tempfile.TemporaryDirectory() as folder:
        ranks.join(0, 1, folder)
        gc.unfreeze()
        torch.set_num_threads(min(len(os.sched_getaffinity(0)), 8))
        if arguments.one_trial:
            handles = trials.start(arguments.size, *SETUPS[arguments.setups[0]])
            print(f"loss {handles.loss.item()}, trained at {time.time()}")
        else:
            compare(arguments)
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
