"""The configurations that teardown is tested in."""

import pytest

from .training import Setup

EVERY = [
    *(Setup(stage, precision) for stage in range(4) for precision in ("fp32", "bf16", "fp16")),
    *(Setup(stage, optimizer="client") for stage in range(4)),
    Setup(0, "fp32", optimizer="client"),
    Setup(1, extra={"data_types": {"grad_accum_dtype": "fp32"}}),  # BF16_Optimizer
    Setup(1, offload="optimizer"),
    Setup(2, offload="optimizer", optimizer="native"),
    Setup(2, "fp16", offload="optimizer", pinned=False, optimizer="client"),
    Setup(2, "fp32", offload="optimizer"),
    Setup(3, offload="optimizer", pinned=False),
    Setup(3, offload="param"),
    Setup(3, offload="both", optimizer="native"),
    Setup(3, "fp16", offload="both", pinned=False, optimizer="client"),
    Setup(3, "fp32", offload="both"),
    Setup(3, zero_init=True),
    Setup(3, offload="both", zero_init=True, optimizer="client"),
    Setup(3, optimizer="none"),
    Setup(3, offload="param", zero_init=True, optimizer="none"),
]
STAGES = [Setup(stage) for stage in range(4)]


def over(*setups):
    return pytest.mark.parametrize("setup", setups, ids=str)


one_and_two_ranks = pytest.mark.parametrize("ranks", [1, 2])
two_ranks = pytest.mark.parametrize("ranks", [2])
zero2_and_zero3 = pytest.mark.parametrize("stage", [2, 3])
