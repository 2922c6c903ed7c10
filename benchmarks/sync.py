"""The time and the peak of a sync to a colocated vLLM, beside TRL's own. Run it with .venv/vllm/bin/python."""

import statistics
import tempfile
import threading
import types

import peft
import torch.distributed as dist
from trl.generation import vllm_generation

import deepspeed_clean

from benchmarks import tables
from benchmarks.timing import seconds
from rig import generators, measure, ranks
from rig.measure import MIB
from rig.training import Setup

SIZES = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 24, "vocab_size": 8000}


def with_peak(action):
    before, levels, done = measure.settled(), [], threading.Event()

    def sample():
        while not done.wait(0.002):
            levels.append(measure.level())

    (thread := threading.Thread(target=sample)).start()
    took = seconds(action)
    done.set()
    thread.join()
    return took, max(levels) - before


def compare(folder):
    base = generators.model(num_attention_heads=16, num_key_value_heads=16, **SIZES)
    if dist.get_rank() == 0:
        base.save_pretrained(folder)
    nbytes = measure.size_of(base.parameters())
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))
    engine = Setup(3).start(model).engine
    accelerator = types.SimpleNamespace(
        state=types.SimpleNamespace(deepspeed_plugin=types.SimpleNamespace(zero_stage=3))
    )
    generation = object.__new__(vllm_generation.VLLMGeneration)
    generation.model, generation._dist = model, vllm_generation.DistributedBackend(accelerator)
    rows = [(f"{nbytes / MIB:,.0f} MiB of weights", "Seconds", "Peak MiB on a rank")]
    with generators.running(folder, "each") as llm:

        def trls():
            llm.collective_rpc("reload_weights", kwargs={"weights_iterator": generation._iter_named_params()})

        for name, switch, action in (
            ("TRL's", deepspeed_clean.unpatch, trls),
            ("TRL's, with `patch()`", deepspeed_clean.patch, trls),
            ("`send_weights`", deepspeed_clean.patch, lambda: deepspeed_clean.send_weights(engine, llm)),
        ):
            switch()
            times, peaks = zip(*[with_peak(action) for _ in range(4)][1:], strict=True)
            rows.append((name, f"{statistics.median(times):.2f}", f"{max(peaks) / MIB:.0f}"))
    return rows


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        tables.save("sync", ranks.run(compare, folder, ranks=2)[0])
