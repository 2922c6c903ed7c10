"""Pipeline, expert and tensor parallelism, and hpZ. After each, a plain engine starts."""

import copy
import gc
import weakref

import deepspeed
import pytest
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from torch import nn

import deepspeed_clean

from support import measure
from support.features import need_module
from support.kinds import (
    WIDTH,
    Blocks,
    assert_plain_after,
    assert_released,
    inputs,
    train_module,
)
from support.leaks import warm_up
from support.setups import one_and_two_ranks, over, two_ranks
from support.training import Setup, assert_weights, device, masters, step

PIPELINES = [
    Setup(*each, extra={"gradient_accumulation_steps": 2}) for each in ((0, "fp32"), (1, "bf16"), (0, "bf16"))
]


def train_pipeline(setup, model=None):
    tied = TiedLayerSpec("tied", nn.Linear, WIDTH, WIDTH)
    layers = [tied, *(LayerSpec(nn.Linear, WIDTH, WIDTH) for _ in range(6)), tied]
    model = model or PipelineModule(layers, num_stages=dist.get_world_size(), loss_fn=nn.MSELoss())
    engine, *handles = deepspeed.initialize(model=model, config=setup.config())
    return engine, handles, engine.train_batch(iter([(inputs(setup.dtype), inputs(setup.dtype))] * 2))


@one_and_two_ranks
@over(*PIPELINES)
def test_pipeline(ranks, setup):
    if ranks > 1 and device().type != "cpu" and dist.get_backend() == "gloo":
        pytest.skip("gloo cannot send from a GPU")
    note = "pipeline parallelism" if ranks > 1 else None
    model, trained = assert_released(lambda: train_pipeline(setup), note=note)
    assert_weights(copy.deepcopy(model), trained)
    resources = measure.resources()

    engine, _, loss = train_pipeline(setup, model)
    assert loss.isfinite()
    assert measure.resources()["groups"] > resources["groups"]
    if ranks > 1:
        with pytest.raises(deepspeed_clean.OptionError, match="would lose what pipeline"):
            engine.destroy(full=True, weights="rank0")
    engine.destroy(full=True, master=True)

    assert measure.resources() == resources


def test_a_dropped_pipeline_engine_is_collected(ranks):
    deepspeed_clean.patch()
    optimizer = weakref.ref(train_pipeline(PIPELINES[1])[0].optimizer)
    gc.collect()
    assert optimizer() is None


class Mixture(nn.Module):
    def __init__(self, ep_size):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.experts = MoE(WIDTH, nn.Linear(WIDTH, WIDTH), num_experts=4, ep_size=ep_size, use_rts=False)

    def forward(self, x):
        output, balance, _ = self.experts(self.first(x))
        return output.float().square().mean() + balance


@pytest.mark.parametrize(("ranks", "ep_size"), [(1, 1), (2, 1), (2, 2)])
def test_mixture_of_experts(ranks, ep_size):
    def train(model=None):
        model = model or Mixture(ep_size)
        groups = deepspeed.moe.utils.split_params_into_different_moe_groups_for_optimizer(
            {"params": list(model.parameters()), "name": "all"}
        )
        engine, *handles = deepspeed.initialize(model=model, model_parameters=groups, config=Setup(2).config())
        loss = engine(inputs())
        engine.backward(loss)
        step(engine)
        return engine, handles, loss

    model, trained = assert_released(train, note="expert parallelism" if ep_size > 1 else None)

    assert all(
        vars(param).keys() == {"allreduce", "group_name"} for param in model.experts.deepspeed_moe.experts.parameters()
    )
    if ep_size == 1:
        assert_weights(copy.deepcopy(model), trained)
    assert model(inputs()).isfinite()
    engine, *_ = train(model)
    expected = masters(model)
    engine.destroy(full=True, master=True)
    assert_weights(model, expected)


@two_ranks
def test_autotp(ranks):
    need_module("deepspeed.module_inject.autotp_config")
    layer_specs = [
        {"patterns": [r".*up_proj\.weight$"], "partition_type": "column"},
        {"patterns": [r".*down_proj\.weight$"], "partition_type": "row"},
    ]
    parallel = {"autotp_size": 2, "partition_config": {"use_default_specs": False, "layer_specs": layer_specs}}
    config = Setup(1, extra={"tensor_parallel": parallel}).config()

    model, _ = assert_released(lambda: train_module(Blocks(), config, inputs()), note="tensor parallelism")

    assert model.layers[0].up_proj.weight.shape == (2 * WIDTH, WIDTH)
    assert model(inputs()).isfinite().all()


@two_ranks
def test_hpz(ranks):
    warm_up(Setup(3))
    groups = measure.resources()["groups"]
    assert_plain_after(Setup(3, zero={"zero_hpz_partition_size": 2}))
    assert measure.resources()["groups"] == groups
