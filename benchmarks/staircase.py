"""Remedies for the cache's staircase, side by side: a Llama under ZeRO-2 on batches of varying length. Needs a GPU."""

import argparse
import contextlib
import gc
import itertools
import os
import statistics
import tempfile
import time

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # For losses that can be compared exactly.

import deepspeed
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import deepspeed_clean

from benchmarks import tables
from rig import ranks

VOCABULARY = 64_000
CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "steps_per_print": 10**6,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "torch_adam": True}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 5 * 10**7},
}
VARIANTS = {
    "none": "None",
    "remedy": "`remedy=True`",
    "expandable": "Expandable segments alone",
    "empty-cache-steps": "`empty_cache()` every 10 steps, as `torch_empty_cache_steps=10`",
    "usual-advice": "`gc.collect()` and `empty_cache()` at each step",
}


def set_expandable(value):
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{value}")
    torch._C._accelerator_setAllocatorSettings("")


def run(variant, lengths, layers):
    """Returns peak reserved, peak allocated, each step's seconds, and the losses."""
    set_expandable(variant == "expandable")
    torch.manual_seed(0)
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": layers, "num_attention_heads": 16}
    with torch.device("cuda"):
        model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **sizes))
    engine = deepspeed.initialize(model=model, config=CONFIG)[0]
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    losses, times = [], [time.perf_counter()]
    with deepspeed_clean.watch(engine, remedy=True) if variant == "remedy" else contextlib.nullcontext() as watch:
        for step, length in enumerate(lengths):
            tokens = torch.randint(VOCABULARY, (4, length), device="cuda")
            loss = engine(tokens, labels=tokens).loss
            if variant == "empty-cache-steps" and step % 10 == 0:  # As a Trainer with torch_empty_cache_steps=10.
                torch.cuda.empty_cache()
            engine.backward(loss)
            engine.step()
            if variant == "usual-advice":
                gc.collect()
                torch.cuda.empty_cache()
            losses.append(loss.item())
            times.append(time.perf_counter())
    peaks = torch.cuda.max_memory_reserved(), torch.cuda.max_memory_allocated()
    if watch is not None:
        print(watch.report())
    deepspeed_clean.release(engine, weights="discard")
    return *peaks, [end - start for start, end in itertools.pairwise(times)], losses


def compared(runs, firsts):
    """Each step's time is its median over the runs. A pause is what a step takes beyond twice the first variant's."""
    ours, theirs = ([*map(statistics.median, zip(*(run[2] for run in each), strict=True))] for each in (runs, firsts))
    pairs = list(zip(ours, theirs, strict=False))
    total = statistics.median(sum(run[2]) for run in runs) / statistics.median(
        sum(run[2][: len(ours)]) for run in firsts
    )
    reserved, allocated, _, losses = runs[0]
    return (
        f"{reserved / allocated:.2f}",
        f"{1000 * statistics.mean(ours):.0f}",
        f"{total:.2f}",
        f"{statistics.median(own / other for own, other in pairs):.2f}",
        f"{sum(own - other for own, other in pairs if own > 2 * other):.2f}",
        "identical" if losses == firsts[0][3][: len(losses)] else "DIFFERENT",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=list(VARIANTS), help="times are relative to the first")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--slow-steps", type=int, default=300, help="for the usual advice")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--repeats", type=int, default=3, help="of the first two variants, in turns")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if not ranks.HAS_GPU:
        raise SystemExit("This benchmark needs a CUDA device.")

    spread = torch.randn(arguments.steps, generator=torch.Generator().manual_seed(arguments.seed))
    lengths = (400 * (0.7 * spread).exp()).clamp(16, 2048).int().tolist()
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    # cuDNN builds a plan for each length, which only the first run would pay for.
    torch.backends.cuda.enable_cudnn_sdp(False)
    with tempfile.TemporaryDirectory() as folder:
        ranks.join(0, 1, folder)
        gc.unfreeze()
        run("none", sorted(lengths)[:: max(len(lengths) // 40, 1)], arguments.layers)  # Loads the kernels.
        results = {variant: [] for variant in arguments.variants}
        for variant in [*arguments.variants[:2] * arguments.repeats, *arguments.variants[2:]]:
            steps = lengths[: arguments.slow_steps] if variant == "usual-advice" else lengths
            results[variant].append(run(variant, steps, arguments.layers))
        rows = [
            (
                "Remedy",
                "Peak reserved over peak allocated",
                "Step, ms",
                "Total time",
                "Steady cost",
                "Pauses, s",
                "Losses",
            )
        ]
        rows += [
            (VARIANTS[variant], *compared(runs, results[arguments.variants[0]])) for variant, runs in results.items()
        ]
        tables.save("staircase", rows, "pauses" * (len(arguments.variants) < len(VARIANTS)))
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
