"""A random rank fails at a random operator of a step. The run then equals its undisturbed twin, bit for bit.

`STEP_FAULTS` sets how many faults each engine gets.
"""

import functools
import os
import random

import deepspeed
import peft
import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import deepspeed_clean
from deepspeed_clean import StepFailedError, recoverable

from rig.failing_steps import BUSY, AtOperator, one_step, start, state_of, undisturbed
from rig.ranks import from_all
from rig.rolling_back import DYNAMIC
from rig.training import Setup

SEEDS = int(os.environ.get("STEP_FAULTS", "6"))
TWICE = {"gradient_accumulation_steps": 2}


def with_lora(model):
    return peft.inject_adapter_in_model(peft.LoraConfig(r=4, target_modules=r"layers\.\d", lora_dropout=0.1), model)


def with_reentrant_checkpoints(model):
    for layer in model.layers:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=True)
    return model


def with_a_leaf(model):
    model.layers[1] = torch.nn.Sequential(model.layers[1], torch.nn.Linear(65, 65))
    deepspeed.utils.set_z3_leaf_modules(model, [torch.nn.Sequential])
    return model


def sharing_its_frozen_layer(model):
    other = Setup(2).model()
    other.frozen = model.frozen
    _others.append(Setup(2).trained(other))
    return model


_others = []
AUTOCAST = {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}
KINDS = {
    "zero0": (Setup(0, "fp32", optimizer="client", extra=TWICE), {}),
    "zero0-fp16": (Setup(0, "fp16", extra=DYNAMIC), {}),
    "zero1": (Setup(1, zero=BUSY, extra=TWICE), {}),
    "zero1-fp32-gradients": (Setup(1, extra={"data_types": {"grad_accum_dtype": "fp32"}, **TWICE}), {}),
    "zero2-fp16": (Setup(2, "fp16", zero=BUSY | {"overlap_comm": True}, extra=DYNAMIC | TWICE), {}),
    "zero2-offload": (Setup(2, offload="optimizer", optimizer="native", zero=BUSY, extra=TWICE), {}),
    "zero3": (Setup(3, zero=BUSY, extra={"gradient_clipping": 0.1}), {}),
    "zero3-fp16-checkpointed": (Setup(3, "fp16", zero=BUSY, extra=DYNAMIC | TWICE), {"checkpointed": True}),
    "zero3-offload": (
        Setup(3, offload="both", optimizer="native", zero=BUSY | {"sub_group_size": 9000}, extra=TWICE),
        {},
    ),
    "zero3-lora": (Setup(3, zero=BUSY), {"wrap": with_lora, "checkpointed": True}),
    "zero3-reentrant": (Setup(3, zero=BUSY, extra=TWICE), {"wrap": with_reentrant_checkpoints}),
    "zero3-leaf-autocast": (Setup(3, "fp32", zero=BUSY, extra=AUTOCAST), {"wrap": with_a_leaf}),
    "zero3-hpz": (Setup(3, zero=BUSY | {"zero_hpz_partition_size": 3}, zero_init=True), {}),
    "zero2-shared-layer": (Setup(2, zero=BUSY | {"contiguous_gradients": False}), {"wrap": sharing_its_frozen_layer}),
}


@pytest.mark.parametrize("ranks", [3])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sample(
    0, "zero0-3", "zero1-3", "zero2-fp16", "zero2-offload", "zero3-fp16", "zero3-offload", "zero3-lora"
)
def test_the_run_equals_its_twin(ranks, kind):
    choose = random.Random(f"{kind}/{SEEDS}")
    if list(KINDS).index(kind) % 2:
        deepspeed_clean.patch()
    setup, options = KINDS[kind]
    make, counts = functools.partial(start, setup, **options), []

    def counted_step(run):
        counter = AtOperator()
        with counter.on(run.engine):
            losses = one_step(run)
        counts.append(from_all(counter.count))
        return losses

    expected = undisturbed(make, steps := SEEDS // 2 + 1, counted_step)
    run, losses, fired = make(), [], 0
    for number in range(steps):
        pending = min(2, SEEDS - fired)
        while len(losses) == number:
            culprit, error = choose.randrange(ranks), choose.choice([torch.OutOfMemoryError, ValueError])
            # A step that follows a failure prefetches less, and one that overflows has no update to end the count.
            point = choose.randint(1, int(0.85 * min(each[culprit] for each in counts)))
            fault = AtOperator(point if pending and culprit == dist.get_rank() else None, error)
            try:
                with recoverable(run.engine, timeout=60), fault.on(run.engine):
                    found = one_step(run)
            except StepFailedError as failure:
                assert (failure.ranks, failure.out_of_memory) == ([culprit], error is not ValueError), failure
                assert "planted" in str(failure) and from_all(fault.has_fired)[culprit]
                pending, fired = pending - 1, fired + 1
            else:
                assert not pending, f"the fault at operator {point} on rank {culprit} did not fire"
                losses.append(found)
    assert fired == SEEDS
    assert (losses, state_of(run)) == expected
