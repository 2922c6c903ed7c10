"""With `patch()`, ZeRO-3 releases layers during the backward pass: shared ones (DeepSpeed #8481), and frozen ones."""

import pytest
import torch

import deepspeed_clean

from rig.branches import SETUP, WIDTH, Branches
from rig.setups import one_and_two_ranks
from rig.training import assert_weights, device, step, weights


def train(*arguments, forwards=1, before_training=lambda: None):
    """The losses, the weights, and the largest share of them that was whole at once in a backward pass."""
    torch.manual_seed(0)
    model, losses = Branches(*arguments), []
    total = sum(map(torch.numel, model.parameters()))
    engine = SETUP.start(model).engine
    before_training()
    for _ in range(3):  # ZeRO-3 records the order of calls in the first steps, and then relies on it.
        losses.append(sum(engine(torch.randn(4, WIDTH).to(device(), SETUP.dtype)) for _ in range(forwards)))
        engine.backward(losses[-1])
        step(engine)
    return [loss.item() for loss in losses], model, max(model.whole) / total


@one_and_two_ranks
@pytest.mark.parametrize(
    ("frozen", "reentrant", "branches", "forwards"),
    [
        (True, False, 2, 1),
        (True, True, 3, 1),
        (True, True, 1, 1),
        (True, None, 2, 1),
        (False, False, 2, 1),
        (False, None, 1, 2),
    ],
)
@pytest.mark.sample(1)
def test_few_weights_are_whole_at_once_and_the_bits_are_the_same(ranks, frozen, reentrant, branches, forwards):
    stock_losses, stock_model, stock_share = train(frozen, reentrant, branches, forwards=forwards)
    expected = weights(stock_model)

    deepspeed_clean.patch()
    losses, model, share = train(frozen, reentrant, branches, forwards=forwards)

    assert share < 0.2 and stock_share > 0.4, (share, stock_share)
    assert losses == stock_losses
    deepspeed_clean.release(model)
    assert_weights(model, expected)


def test_an_engine_from_before_the_patch(ranks):
    assert train(True, None, 2, before_training=deepspeed_clean.patch)[2] < 0.2
