"""ZeRO-3's gathered weights go after their layer, although autograd has saved views of them."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import deepspeed_clean

from rig import families, training
from rig.moving import assert_equal
from rig.setups import two_ranks
from rig.training import Setup, weights

NOTHING = ("max_live_parameters", "max_reuse_distance", "prefetch_bucket_size", "param_persistence_threshold")
LEAN = Setup(3, zero={f"stage3_{name}": 0 for name in NOTHING})

pytestmark = pytest.mark.skipif(
    not hasattr(torch._C._autograd.SavedTensor, "data"), reason="this release of PyTorch hides saved tensors"
)


def following_copies(model):
    copies = []

    def note(module, *_):
        copies.extend((StorageWeakRef(p.untyped_storage()), p.nbytes) for p in module.parameters(recurse=False))

    for module in model.modules():
        module.register_forward_hook(note)
    return lambda: sum({each.cdata: nbytes for each, nbytes in copies if not each.expired()}.values())


@two_ranks
@pytest.mark.parametrize(("family", "own_linear"), [("qwen3 moe", True), ("llama", False)])
def test_the_copies_go_and_training_gives_the_same_bits(ranks, family, own_linear):
    def train():
        still_whole = following_copies(model := families.build(family))
        engine = replace(LEAN, zero=LEAN.zero | {"memory_efficient_linear": own_linear}).start(model).engine
        losses = families.train(engine, range(2))
        loss = engine(input_ids=families.tokens(), labels=families.tokens()).loss
        kept = still_whole()
        engine.backward(loss)
        training.step(engine)
        return kept / sum(param.ds_numel * 2 for param in model.parameters()), losses, weights(model)

    share, *stock = train()
    deepspeed_clean.patch()
    ours, *found = train()
    assert share > 0.3 and ours < 0.1  # gloo may not yet have let go of the last.
    assert_equal(found, stock)


class WithSideLoss(nn.Linear):
    def forward(self, x):
        self.side, self.view = x @ self.weight[1:].t(), self.weight.detach()[0]
        return self.side.relu()


@two_ranks
def test_a_view_that_stays_is_reported_and_a_gradient_may_go_around_the_outputs(ranks):
    deepspeed_clean.patch()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), WithSideLoss(64, 64).requires_grad_(False))
    inputs = torch.ones(2, 64, dtype=torch.bfloat16, device=training.device())
    engine = LEAN.start(model).engine
    expected = weights(model)["1.weight"][1:].sum(0).expand(2, 64)
    model[1](x=inputs.requires_grad_())
    assert deepspeed_clean.memory_report(engine).roles["gathered_parameters"] >= 64 * 64 * 2
    del model[1].view
    assert not deepspeed_clean.memory_report(engine).roles.get("gathered_parameters")
    torch.testing.assert_close(torch.autograd.grad(model[1].side.sum(), inputs)[0].cpu(), expected)


@two_ranks
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_with_checkpointing_and_a_restore_in_between(ranks, is_reentrant):
    def start():
        model = families.build("qwen3 moe")
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        families.train(engine := LEAN.start(model).engine)
        return engine

    expected = families.train(start(), range(2))
    deepspeed_clean.patch()
    point = deepspeed_clean.snapshot(engine := start())
    for _ in range(3):
        assert families.train(engine, range(2)) == expected
        point.restore()
