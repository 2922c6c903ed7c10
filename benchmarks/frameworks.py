"""MiB of live memory that each run of a framework leaves beyond its weights, with every handle still referenced."""

import functools

import deepspeed_clean

from benchmarks import tables
from rig import hugging_face as hf
from rig import lit, preferences, ranks
from rig.leaks import mib_per_run


def trainer(stage):
    made = hf.trained(stage, **hf.CHECKPOINTING)
    return made, [made.model], made.deepspeed


def dpo(stage):
    made = preferences.dpo(stage)
    made.train()
    return made, [made.model, made.ref_model.module], made.deepspeed


only_accelerator = functools.cache(hf.accelerator)  # Stock accelerate refuses a second one.


def accelerate(stage):
    accelerator, model = only_accelerator(stage), hf.llama()
    accelerator.free_memory()
    return accelerator, [model], hf.prepared(accelerator, model)


def lightning(stage):
    made = lit.fitted(stage)
    return made, [made.lightning_module], made.model


def left(start, stage, clean):
    def run():
        owner, models, handles = start(stage)
        if clean:
            deepspeed_clean.release(owner)
        return (owner, handles), models

    return mib_per_run(run)


def left_by_search(_, stage, clean):
    """From when the first trial loads its model to when the last one does, for each trial."""
    hf.search(stage, 1)
    if clean:
        deepspeed_clean.patch()
    *_, levels = hf.search(stage, 5)
    return (levels[-1] - levels[0]) / 4


def main():
    rows = [("MiB per run", "ZeRO-2, stock", "released", "ZeRO-3, stock", "released")]
    cases = [(start.__name__, left, start) for start in (trainer, dpo, accelerate, lightning)]
    for name, measure, start in [*cases, ("optuna", left_by_search, None)]:
        found = [ranks.run(measure, start, stage, clean)[0] for stage in (2, 3) for clean in (False, True)]
        rows.append((name, *(f"{mib:.2f}" for mib in found)))
    tables.save("frameworks", rows)


if __name__ == "__main__":
    main()
