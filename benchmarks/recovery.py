"""What a `recoverable` block costs, how soon ranks go on after a failure, and a change of stage in memory."""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist

import deepspeed_clean

from benchmarks import tables
from benchmarks.live_model import PRECISION, llama
from benchmarks.timing import seconds
from rig import ranks
from rig.ranks import from_all
from rig.training import Setup, device, step

ZERO = {
    "reduce_bucket_size": 5 * 10**7,
    "allgather_bucket_size": 5 * 10**8,
    "stage3_param_persistence_threshold": 10**5,
}


def start(stage, arguments, **extra):
    setup = Setup(stage, PRECISION, optimizer="native" if ranks.HAS_GPU else "configured", zero=ZERO, extra=extra)
    return setup.start(llama(arguments.width, arguments.layers)).engine


def train(engine, arguments):
    tokens = torch.randint(arguments.width, (4, arguments.tokens // 4), device=device())
    engine.backward(engine(input_ids=tokens, labels=tokens).loss)
    step(engine)


def block(stage, arguments):
    deepspeed_clean.patch()
    engine, failed_at, last = start(stage, arguments), [], dist.get_world_size() - 1

    def timed(context):
        def action():
            with context(engine):
                train(engine, arguments)

        return seconds(action)

    def fail(_):
        if dist.get_rank() == last:
            failed_at.append(time.time())
            raise torch.OutOfMemoryError("planted")

    def until_ready():
        layer = engine.module.model.layers[arguments.layers // 2].mlp
        hook = layer.register_forward_hook(lambda _, __, output: output.register_hook(fail) and None)
        with hook, contextlib.suppress(deepspeed_clean.StepFailedError), deepspeed_clean.recoverable(engine):
            train(engine, arguments)
        return max(from_all(time.time())) - from_all(failed_at)[last][-1]

    contexts = contextlib.nullcontext, deepspeed_clean.recoverable
    count = arguments.shared_pairs if last and ranks.HAS_GPU else arguments.pairs
    pairs = [list(map(timed, contexts)) for _ in range(count + 1)][1:]
    low, median, high = statistics.quantiles((100 * (ours / plain - 1) for plain, ours in pairs), n=4)
    return (
        f"ZeRO-{stage}",
        last + 1,
        f"{1000 * statistics.median(plain for plain, _ in pairs):.0f}",
        f"{median:.1f}% ({low:.1f} to {high:.1f})",
        f"{statistics.median(until_ready() for _ in range(3)):.2f}",
    )


def carry(arguments, folder):
    old, new = start(2, arguments), start(3, arguments)
    train(old, arguments)
    ours = seconds(lambda: deepspeed_clean.snapshot(old, portable=True).restore(into=new))
    deepspeed_clean.release(new, weights="discard")
    new = start(3, arguments, checkpoint={"load_universal": True})

    def convert():
        if dist.get_rank() == 0:
            paths = ["--input_folder", f"{folder}/zero2", "--output_folder", f"{folder}/universal"]
            command = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", *paths, "--inject_missing_state"]
            subprocess.run(command, check=True, capture_output=True)
        from_all()  # In a barrier, NCCL would keep the GPU busy.

    steps = lambda: old.save_checkpoint(folder, "zero2"), convert, lambda: new.load_checkpoint(folder, "universal")
    theirs = list(map(seconds, steps))
    assert new.global_steps == 1
    return f"{ours:.2f}", *(f"{each:.2f}" for each in theirs), f"{ours / sum(theirs):.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=2048 if ranks.HAS_GPU else 512)
    parser.add_argument("--layers", type=int, default=18 if ranks.HAS_GPU else 8)
    parser.add_argument("--tokens", type=int, default=8192 if ranks.HAS_GPU else 256)
    parser.add_argument("--pairs", type=int, default=20)
    parser.add_argument("--shared-pairs", type=int, default=3, help="for two ranks on a GPU, whose steps are slow")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2], help="for the block")
    parser.add_argument("parts", nargs="*", default=["block", "carry"])
    arguments = parser.parse_args()
    if "block" in arguments.parts:
        headings = "Stage", "Ranks", "Step, ms", "Added by the block (quartiles)", "Ready after a failure, seconds"
        rows = [ranks.run(block, stage, arguments, ranks=count)[0] for count in arguments.ranks for stage in (2, 3)]
        tables.save("recovery", [headings, *rows])
    if "carry" in arguments.parts:
        headings = "Snapshot and restore, seconds", "Save", "Convert", "Load", "Share of their time"
        with tempfile.TemporaryDirectory() as folder:
            tables.save("portable", [headings, ranks.run(carry, arguments, folder, ranks=2)[0]])


if __name__ == "__main__":
    main()
