"""Pickles whole models after a teardown, for test_released_interface.py. Run it with a release first on the path.

From the root: `PYTHONPATH=RELEASE:. python tests/saved/make_models.py tests/saved/models-COMMIT.pt`
"""

import sys
import tempfile

import torch
from torch import nn

import deepspeed_clean

from rig import ranks
from rig.training import Setup, device

CASES = {
    "zero0": (Setup(0), [{}]),
    "zero2": (Setup(2), [{}]),
    "zero2, master": (Setup(2, offload="optimizer"), [{"master": True}]),
    "zero3": (Setup(3), [{}]),
    "zero3, sharded first": (Setup(3, offload="both"), [{"weights": "sharded"}, {"weights": "rank0"}]),
}


def released(setup, calls):
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 4))
    model[3].weight = model[0].weight
    model.register_buffer("table", torch.arange(4))
    engine, inputs = setup.start(model).engine, torch.randn(4, 4).bfloat16()
    engine.backward(engine(inputs.to(device())).sum())
    engine.step()
    for options in calls:
        deepspeed_clean.release(model, **{"weights": "cpu"} | options)
    inputs = inputs.to(model[0].weight.dtype)
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    return model.eval(), weights, inputs, model(inputs).detach()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        ranks.join(0, 1, folder)
        deepspeed_clean.patch()
        torch.save({name: released(*case) for name, case in CASES.items()}, sys.argv[1])
