"""What `patch()` costs a real step, and the memory that it saves an MoE's forward pass and a Trainer's checkpoint."""

import argparse
import os
import statistics
import tempfile
import threading

import torch
import transformers

import deepspeed_clean

from benchmarks import tables
from benchmarks.timing import seconds
from rig import hugging_face as hf
from rig import measure, ranks
from rig.measure import MIB
from rig.training import Setup, device, step

PRECISION, ITEMSIZE = ("bf16", 2) if ranks.HAS_GPU else ("fp32", 4)  # Many CPUs only emulate bf16.
SAVED = (2048, 18) if ranks.HAS_GPU else (1280, 12)  # The width and layers of a model of more than one file.
LEAN = ("max_live_parameters", "max_reuse_distance", "prefetch_bucket_size", "param_persistence_threshold")


def llama(width, layers):
    sizes = {"hidden_size": width, "intermediate_size": 11 * width // 4, "num_attention_heads": width // 128}
    with device():
        return transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=16 * width, num_hidden_layers=layers, **sizes)
        )


def cost(stage, offload, arguments):
    """Steps of one engine, with and without the fixes in turn."""
    zero = {
        "reduce_bucket_size": 5 * 10**7,
        "allgather_bucket_size": 5 * 10**8,
        "stage3_param_persistence_threshold": 10**5,
    }
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // 2, 1))  # For the Adam on the host.
    setup = Setup(
        stage, PRECISION, offload=offload, optimizer="native" if offload or ranks.HAS_GPU else "configured", zero=zero
    )
    engine = setup.start(llama(arguments.width, arguments.layers)).engine
    tokens = torch.randint(arguments.width, (4, arguments.tokens // 4), device=device())

    def train():
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        step(engine)

    def timed(switch):
        switch()
        train()
        return statistics.median(seconds(train) for _ in range(3)), measure.settled()

    timed(deepspeed_clean.unpatch)
    pairs = [(timed(deepspeed_clean.unpatch), timed(deepspeed_clean.patch)) for _ in range(arguments.pairs)]
    shares = sorted(100 * (ours[0] / stock[0] - 1) for stock, ours in pairs)
    return (
        f"ZeRO-{stage}",
        offload or "none",
        f"{1000 * statistics.median(stock[0] for stock, _ in pairs):.0f}",
        f"{statistics.median(shares):.1f}% ({shares[0]:.1f} to {shares[-1]:.1f})",
        f"{statistics.median(ours[1] - stock[1] for stock, ours in pairs) / MIB:.1f}",
    )


def held_by_experts(patched, width):
    if patched:
        deepspeed_clean.patch()
    sizes = {"hidden_size": width, "moe_intermediate_size": width // 2, "num_experts": 8, "num_experts_per_tok": 4}
    small = {"vocab_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 8}
    model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes, **small))
    total = ITEMSIZE * sum(param.numel() for param in model.parameters())
    engine = Setup(3, PRECISION, zero={f"stage3_{name}": 0 for name in LEAN}).start(model).engine
    tokens = torch.arange(16, device=device())[None]
    for _ in range(2):
        start = measure.settled()
        loss = engine(input_ids=tokens, labels=tokens).loss
        held = measure.settled() - start
        engine.backward(loss)
        step(engine)
    return total, held


def peak_of_checkpoint(patched, stage, folder):
    if patched:
        deepspeed_clean.patch()
    trainer = hf.trainer(
        stage,
        lambda: llama(*SAVED),
        max_steps=1,
        output_dir=folder,
        save_only_model=True,
        bf16=ranks.HAS_GPU,
    )
    trainer.train()
    measure.settled()
    levels, done = [measure.trimmed_rss()], threading.Event()

    def sample():
        while not done.wait(0.002):
            levels.append(measure.rss())

    (thread := threading.Thread(target=sample)).start()
    time = seconds(lambda: trainer._save_checkpoint(trainer.model_wrapped, None))
    done.set()
    thread.join()
    return (
        ITEMSIZE * sum(getattr(p, "ds_numel", p.numel()) for p in trainer.model.parameters()),
        max(levels) - levels[0],
        time,
    )


def memory(arguments):
    rows = [("MiB", "Model", "Stock", "`patch()`")]
    (total, stock), (_, ours) = (
        ranks.run(held_by_experts, on, arguments.width // 2, ranks=2)[0] for on in (False, True)
    )
    rows.append(("A Qwen3-MoE after its forward pass, ZeRO-3", *(f"{n / MIB:,.0f}" for n in (total, stock, ours))))
    for stage in (2, 3):
        found = []
        for patched in (False, True):
            with tempfile.TemporaryDirectory() as folder:
                found.append(ranks.run(peak_of_checkpoint, patched, stage, folder, ranks=2))
        for rank, results in enumerate(zip(*found, strict=True)):
            cells = (f"{peak / MIB:,.0f}" + (f" in {time:.1f} s" if rank == 0 else "") for _, peak, time in results)
            rows.append(
                (f"The host at a checkpoint, ZeRO-{stage}, rank {rank}", f"{results[0][0] / MIB:,.0f}", *cells)
            )
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["step", "memory"])
    for name, default in {"width": (512, 2048), "layers": (8, 18), "tokens": (256, 8192), "pairs": (3, 5)}.items():
        parser.add_argument(f"--{name}", type=int, default=default[ranks.HAS_GPU])
    arguments = parser.parse_args()
    if "step" in arguments.parts:
        kinds = (2, ""), (2, "optimizer"), (3, ""), (3, "both")
        rows = [ranks.run(cost, stage, offload, arguments)[0] for stage, offload in kinds]
        tables.save("live-step", [("Stage", "Offload", "Step, ms", "`patch()` adds", "And MiB"), *rows])
    if "memory" in arguments.parts:
        tables.save("live-memory", memory(arguments))


if __name__ == "__main__":
    main()
