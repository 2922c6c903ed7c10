"""Random edits, freezes, copies and saves on an engine and on a plain PyTorch twin. `LIVE_SEEDS=10:90` runs more."""

import copy
import io
import os
import random

import deepspeed
import pytest
import torch

import deepspeed_clean

from rig import training
from rig.training import Net, Setup, weights

SETUPS = [Setup(0), Setup(1), Setup(2), Setup(2, offload="optimizer"), Setup(3), Setup(3, offload="both")]
LAYERS = ["embed", "layers.0", "layers.1", "layers.2"]
START, STOP = map(int, os.environ.get("LIVE_SEEDS", f"0:{len(SETUPS)}").split(":"))


def optimizer_of(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1, momentum=0.9, weight_decay=0.01)


def reloaded(thing):
    torch.save(thing, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


def draw(choose, twin):
    """Return an action that does the same to either model. It may return a copy."""
    name, layer = choose.choice([name for name, _ in twin.named_parameters()]), choose.choice(LAYERS)
    new, flag = torch.randn_like(twin.get_parameter(name)) / 8, choose.random() < 0.5
    state = {key: values * 0.9 for key, values in twin.get_submodule(layer).state_dict().items()}

    def in_a_block(model):
        with deepspeed.zero.GatheredParameters([model.get_parameter(name)], modifier_rank=0):
            model.get_parameter(name).add_(new)

    actions = [
        in_a_block,
        lambda model: model.get_parameter(name).mul_(0.5),
        lambda model: model.get_parameter(name).data.lerp_(new, 0.5),
        lambda model: setattr(model.get_parameter(name), "data", new.clone()),
        lambda model: model.state_dict()[name].sub_(new),
        lambda model: model.get_submodule(layer).load_state_dict(state),
        lambda model: model.get_submodule(layer).requires_grad_(flag),
        lambda model: model.get_submodule(layer).requires_grad_(flag),
        lambda model: model(training.batch()),
        lambda model: {"": weights(copy.deepcopy(model.get_submodule(layer)))},
        lambda model: {"": weights(reloaded(model.get_submodule(layer)))},
        lambda model: {"": dict(reloaded(model.state_dict()))},
    ]
    return choose.choice(actions)


@pytest.mark.parametrize("ranks", [2])
@pytest.mark.parametrize("seed", range(START, STOP))
def test_an_engine_agrees_with_its_twin(ranks, seed):
    deepspeed_clean.patch()
    choose, like = random.Random(seed), SETUPS[seed % len(SETUPS)]
    setup = Setup(like.stage, "fp32", like.offload, optimizer="none", extra={"zero_allow_untested_optimizer": True})
    torch.manual_seed(seed)
    twin = Net().to(training.device())
    model, optimizer = copy.deepcopy(twin), optimizer_of(twin)
    engine = deepspeed.initialize(model=model, optimizer=optimizer_of(model), config=setup.config())[0]
    for _ in range(12):
        for _ in range(choose.randrange(5)):
            action = draw(choose, twin)
            with torch.no_grad():
                expected, found = action(twin), action(model)
            if type(expected) is dict:
                torch.testing.assert_close(found, expected, check_device=False)
        tokens = torch.randint(training.VOCABULARY, (4,)).to(training.device())
        engine.backward(engine(tokens))
        training.step(engine)
        twin(tokens).backward()
        optimizer.step()
        optimizer.zero_grad()
        if choose.random() < 0.3:  # Not always: reading them releases what ZeRO-3 keeps whole.
            torch.testing.assert_close(weights(model), weights(twin))
    torch.testing.assert_close(weights(model), weights(twin))
