"""Engines that train in FP8 work with every call, and leave a plain model."""

import copy
import io
import os

import deepspeed
import pytest
import torch
from torch import nn

import deepspeed_clean

from rig import faults, measure, training
from rig.features import need_module
from rig.moving import assert_equal, in_files, streamed
from rig.ranks import HAS_GPU, from_all
from rig.setups import one_and_two_ranks, over
from rig.training import Setup, device

RECIPE = {"enabled": True, "module_name_patterns": ["2"], "config": {"float8_linear_recipe": "tensorwise"}}
TORCHAO = {"quantization": {"torchao": {"fp8": RECIPE}}}
SETUPS = [
    Setup(0, extra=TORCHAO),
    Setup(1, extra=TORCHAO | {"data_types": {"grad_accum_dtype": "fp32"}}),  # BF16_Optimizer
    Setup(1, offload="optimizer", extra=TORCHAO),
    Setup(2, optimizer="client", extra=TORCHAO),
]


def mlp(width=64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, width), nn.Tanh(), nn.Linear(width, width), nn.Linear(width, 16))


def allow_torchao():
    """DeepSpeed asks for an H100, although TorchAO's layers also run on a CPU."""
    need_module("torchao")
    need_module("deepspeed.runtime.quantization.torchao")
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    if not HAS_GPU:
        from deepspeed.runtime.quantization import torchao
        from torchao.prototype.moe_training.config import Float8TrainingOpConfig

        convert = torchao.configure_fp8
        deepspeed.get_accelerator().get_training_quantization_config = lambda _: Float8TrainingOpConfig
        torchao.configure_fp8 = lambda model, settings, _: convert(model, settings, "cuda")


def inputs():
    return torch.linspace(-1, 1, 16 * 64, device=device()).view(16, 64).bfloat16()


def train(engine, steps=2, midway=lambda: None):
    losses = []
    for _ in range(steps):
        loss = engine(inputs()).float().square().mean()
        midway()
        engine.backward(loss)
        training.step(engine)
        losses.append(loss.item())
    return losses


def start(setup, **sizes):
    engine = setup.start(mlp(**sizes)).engine
    assert type(engine.module[2].weight) is not nn.Parameter
    train(engine)
    return engine


@one_and_two_ranks
@over(*SETUPS)
def test_it_trains_on_as_its_twin_after_every_call(ranks, tmp_path, setup):
    allow_torchao()
    expected, engine = train(start(setup), 6), start(setup)

    def sleep():
        with deepspeed_clean.asleep(engine, folder=None if HAS_GPU else tmp_path) as report:
            assert not report.notes
            engine.save_checkpoint(tmp_path / "checkpoint", "tag")
            junk.append([torch.full((size,), torch.nan, device=device()) for size in (2**12, 4744, 2**13)])

    junk, point = [], deepspeed_clean.snapshot(engine)
    for _ in range(2):
        assert train(engine, midway=sleep) == expected[:2]
        sleep()
        point.restore()
    train(engine)
    sleep()
    torch.save(engine.module.state_dict(), file := io.BytesIO())
    stored = torch.load(io.BytesIO(file.getvalue()), weights_only=False)["2.weight"]
    assert_equal(stored._data, streamed(engine)["2.weight"])

    point, masters = deepspeed_clean.snapshot(engine), streamed(engine, master=True)
    deepspeed_clean.save_weights(engine, tmp_path / "save", master=True)
    assert_equal(in_files(tmp_path / "save"), masters)
    train(engine)
    deepspeed_clean.load_weights(engine, tmp_path / "save")
    assert train(engine, 1) == expected[2:3]
    point.restore()
    assert train(engine, 4) == expected[2:]
    from_all()


@pytest.mark.parametrize("master", [False, True])
@over(*SETUPS)
def test_a_teardown_gives_plain_weights_and_frees_the_rest(ranks, setup, master):
    allow_torchao()
    first = start(setup, width=1024)  # On a GPU, each kernel takes some of the heap when it is first used.
    streamed(first, master=master)
    deepspeed_clean.release(first, master=master)
    deepspeed_clean.release(first, weights="discard")
    before, engine = measure.settled(), start(setup, width=1024)
    expected, model = streamed(engine, master=master), engine.module

    counted = deepspeed_clean.memory_report(engine).roles
    assert counted["weights"] == pytest.approx(2 * sum(param.numel() for param in model.parameters()), rel=0.01)
    assert counted["master_weights"] == pytest.approx(2 * counted["weights"], rel=0.01)

    report = deepspeed_clean.release(engine, master=master)

    assert_equal(dict(model.state_dict()), expected)
    assert {(type(param), *vars(param)) for param in model.parameters()} == {(nn.Parameter,)}
    for each in (report, deepspeed_clean.release(model, weights="discard")):
        assert not each.survivors, each
    del expected
    assert measure.settled() - before < measure.MIB


def test_after_a_failed_start_the_users_optimizer_still_has_the_models_parameters(ranks):
    allow_torchao()
    deepspeed_clean.patch()
    model, setup = mlp().to(device(), torch.bfloat16), SETUPS[-1]
    optimizer, expected = torch.optim.AdamW(model.parameters()), copy.deepcopy(model.state_dict())
    stage_2 = deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(stage_2, "initialize_optimizer_states", faults.raising(KeyboardInterrupt))
        deepspeed.initialize(model=model, optimizer=optimizer, config=setup.config())
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
    assert_equal(model.state_dict(), expected)


def test_a_released_model_no_longer_quantizes_by_subchannel(ranks):
    need_module("deepspeed.runtime.quantization.subchannel")
    engine = Setup(2, extra={"quantization": {"subchannel": {"enabled": True}}}).start(model := mlp()).engine
    train(engine)
    assert type(model[0]) is not nn.Linear

    deepspeed_clean.release(engine)

    (plain := mlp().to(device(), torch.bfloat16)).load_state_dict(model.state_dict())
    assert torch.equal(model(inputs()), plain(inputs()))
    assert (type(model[0]), vars(model[0]).keys()) == (nn.Linear, vars(plain[0]).keys())
