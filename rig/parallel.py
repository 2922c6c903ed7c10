"""Engines with process groups of their own. Each function returns the engine, other handles, and a further step."""

import deepspeed
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from torch import nn

from .features import need_module
from .kinds import WIDTH, Blocks, inputs
from .training import Setup, batch, step

PIPELINES = [
    Setup(*each, extra={"gradient_accumulation_steps": 2}) for each in ((0, "fp32"), (1, "bf16"), (0, "bf16"))
]


def _trained(model, config, x, **arguments):
    engine, *handles = deepspeed.initialize(model=model, config=config, **arguments)

    def train():
        loss = engine(x).float().mean()
        engine.backward(loss)
        step(engine)
        return loss

    return engine, handles, train(), train


def train_pipeline(setup, model=None):
    tied = TiedLayerSpec("tied", nn.Linear, WIDTH, WIDTH)
    layers = [tied, *(LayerSpec(nn.Linear, WIDTH, WIDTH) for _ in range(6)), tied]
    model = model or PipelineModule(layers, num_stages=dist.get_world_size(), loss_fn=nn.MSELoss())
    engine, *handles = deepspeed.initialize(model=model, config=setup.config())

    def train():
        return engine.train_batch(iter([(inputs(setup.dtype), inputs(setup.dtype))] * 2))

    return engine, handles, train(), train


class Mixture(nn.Module):
    def __init__(self, ep_size):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.experts = MoE(WIDTH, nn.Linear(WIDTH, WIDTH), num_experts=4, ep_size=ep_size, use_rts=False)

    def forward(self, x):
        output, balance, _ = self.experts(self.first(x))
        return output.float().square().mean() + balance


def train_mixture(ep_size, model=None):
    model = model or Mixture(ep_size)
    groups = deepspeed.moe.utils.split_params_into_different_moe_groups_for_optimizer(
        {"params": list(model.parameters()), "name": "all"}
    )
    return _trained(model, Setup(2).config(), inputs(), model_parameters=groups)


def train_autotp():
    need_module("deepspeed.module_inject.autotp_config")
    layer_specs = [
        {"patterns": [r".*up_proj\.weight$"], "partition_type": "column"},
        {"patterns": [r".*down_proj\.weight$"], "partition_type": "row"},
    ]
    parallel = {"autotp_size": 2, "partition_config": {"use_default_specs": False, "layer_specs": layer_specs}}
    return _trained(Blocks(), Setup(1, extra={"tensor_parallel": parallel}).config(), inputs())


def train_hpz():
    setup = Setup(3, zero_init=True, zero={"zero_hpz_partition_size": 2})
    return _trained(setup.model(), setup.config(), batch())
