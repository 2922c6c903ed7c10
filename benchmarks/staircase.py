"""Remedies for the cache's staircase, side by side: a Llama under ZeRO-2 on batches of varying length. Needs a GPU."""

import argparse
import contextlib
import gc
import os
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


def run(variant, lengths):
    """Returns peak reserved, peak allocated, each step's seconds, and the losses."""
    set_expandable(variant == "expandable")
    torch.manual_seed(0)
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 12, "num_attention_heads": 16}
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
    return *peaks, [end - times[0] for end in times[1:]], losses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=list(VARIANTS), help="times are relative to the first")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--slow-steps", type=int, default=300, help="for the usual advice")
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
        run("none", sorted(lengths)[:: max(len(lengths) // 40, 1)])  # Loads the kernels.
        first, rows = None, [("Remedy", "Peak reserved over peak allocated", "Step time", "Losses")]
        for variant in arguments.variants:
            steps = lengths[: arguments.slow_steps] if variant == "usual-advice" else lengths
            reserved, allocated, times, losses = result = run(variant, steps)
            _, _, first_times, first_losses = first = first or result
            time_ratio = times[-1] / first_times[len(times) - 1]
            same = "identical" if losses == first_losses[: len(losses)] else "DIFFERENT"
            rows.append((VARIANTS[variant], f"{reserved / allocated:.2f}", f"{time_ratio:.2f}", same))
        tables.save("staircase", rows)
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
