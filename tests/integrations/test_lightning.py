"""`release` for Lightning's Trainer and Fabric."""

import gc
import sys
import warnings

import pytest
import torch

import deepspeed_clean

from rig import lit
from rig.leaks import assert_leaks_until_patched, mib_per_run
from rig.setups import one_and_two_ranks, zero2_and_zero3
from rig.training import Net, assert_weights, batch, device, weights


@zero2_and_zero3
def test_a_fit_leaves_only_its_weights(ranks, stage):
    def run(release=True):
        trainer = lit.fitted(stage)
        handles = trainer, trainer.model, trainer.optimizers, trainer.lr_scheduler_configs
        if release:
            deepspeed_clean.release(trainer)
        return handles, [trainer.lightning_module]

    assert mib_per_run(run) < 1
    assert mib_per_run(lambda: run(release=False), runs=1) > 10


def test_a_trainer_gives_and_takes_weights_without_being_released(ranks):
    trainer = lit.fitted(3)
    halved = {name: tensor / 2 for name, tensor in deepspeed_clean.iter_weights(trainer, device="cpu")}
    deepspeed_clean.load_weights(trainer, halved)
    deepspeed_clean.release(trainer)
    model = trainer.lightning_module
    assert_weights(model, {name: halved[name] for name, _ in model.named_parameters()})


@zero2_and_zero3
def test_with_only_the_patch_a_dropped_trainer_frees_its_engine(ranks, stage):
    assert_leaks_until_patched(lambda: lit.fitted(stage))


@zero2_and_zero3
@one_and_two_ranks
def test_a_released_trainer_has_and_saves_the_trained_weights(ranks, stage, tmp_path):
    if ranks > 1 and lit.HAS_GPU:
        pytest.skip("Lightning wants a GPU for each rank")
    sys.unraisablehook = (unraisable := []).append
    trainer = lit.fitted(stage)
    module, trained = trainer.lightning_module, weights(trainer.lightning_module)

    deepspeed_clean.release(trainer)
    gc.collect()

    assert trainer.model is module
    assert_weights(module, trained, on="cpu")
    assert module.device == torch.device("cpu")
    trainer.save_checkpoint(tmp_path / "plain.ckpt")
    saved = torch.load(tmp_path / "plain.ckpt", weights_only=False)["state_dict"]
    assert all(torch.equal(saved[name], weight) for name, weight in trained.items())
    assert not [str(each.exc_value) for each in unraisable]


@zero2_and_zero3
def test_a_released_trainer_runs_again(ranks, stage):
    trainer = lit.fitted(stage)
    module, trained = trainer.lightning_module, weights(trainer.lightning_module)
    deepspeed_clean.release(trainer, weights="device")
    assert module.device == device()

    assert trainer.test(module, lit.loader(), verbose=False)[0]["loss"] > 0
    deepspeed_clean.release(trainer)
    assert_weights(module, trained)

    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, lit.loader())
    assert trainer.strategy.deepspeed_engine.zero_optimization_stage() == stage
    assert not torch.equal(weights(module)["net.embed.weight"], trained["net.embed.weight"])


@zero2_and_zero3
@pytest.mark.parametrize("patched", [False, True], ids=["stock", "patched"])
def test_the_engines_of_fit_and_test_are_both_released(ranks, stage, patched):
    warnings.simplefilter("error", deepspeed_clean.DeepSpeedCleanWarning)
    if patched:
        deepspeed_clean.patch()

    def run():
        trainer = lit.fitted(stage)
        module, trained = trainer.lightning_module, weights(trainer.lightning_module)
        module.to(device())  # Lightning has moved the buffers to the host, and ZeRO-3 would not move them back.
        trainer.test(module, lit.loader(), verbose=False)
        deepspeed_clean.release(trainer)
        assert_weights(module, trained)
        return trainer, [module]

    assert mib_per_run(run, runs=2) < 1


@zero2_and_zero3
def test_repeated_fabric_setup_leaves_only_the_weights(ranks, stage):
    fabric = lit.fabric(stage)

    def run():
        model = Net(width=701)
        handles = lit.train(fabric, model)
        deepspeed_clean.release(fabric)
        return handles, [model]

    assert mib_per_run(run) < 1


@zero2_and_zero3
def test_each_of_fabrics_modules_comes_back_plain(ranks, stage):
    sys.unraisablehook = (unraisable := []).append
    fabric, first, second = lit.fabric(stage), Net(), Net(width=33)
    wrapped, optimizer, _ = lit.train(fabric, first)
    other = fabric.setup(second, torch.optim.SGD(second.layers.parameters(), lr=1))
    expected, loss = (weights(first), weights(second)), wrapped(batch()).item()

    deepspeed_clean.release(fabric, weights="device")

    assert_weights(first, expected[0])
    assert_weights(second, expected[1])
    assert wrapped(batch()).item() == pytest.approx(loss, rel=0.01)
    del optimizer, other
    gc.collect()
    assert not [str(each.exc_value) for each in unraisable]
