"""A model, and real engines to train it with."""

import contextlib
import functools
from dataclasses import dataclass, field
from typing import Any

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch import nn
from torch.utils.checkpoint import checkpoint

from .features import need_zero_options

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
VOCABULARY = 101


def device():
    return torch.device(get_accelerator().current_device_name())


class Net(nn.Module):
    """Has a tie, a frozen layer, buffers, small parameters that ZeRO-3 persists, and sizes that need padding."""

    def __init__(self, width=65, depth=3, checkpointed=False):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.norm = nn.LayerNorm(width)
        self.gain = nn.Parameter(torch.ones(()))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.arange(width) / width)
        self.register_buffer("order", torch.arange(VOCABULARY).flip(0), persistent=False)
        self.checkpointed = checkpointed

    def forward(self, tokens):
        hidden = self.embed(tokens)
        hidden = hidden + self.shift.to(hidden.dtype)
        for layer in self.layers:
            update = checkpoint(layer, hidden, use_reentrant=False) if self.checkpointed else layer(hidden)
            hidden = hidden + torch.tanh(update)
        logits = self.head(self.norm(self.frozen(hidden))) * self.gain
        return nn.functional.cross_entropy(logits.float() / 50, self.order[tokens])


@dataclass(frozen=True)
class Setup:
    stage: int
    precision: str = "bf16"
    offload: str = ""  # "optimizer", "param" or "both"
    pinned: bool = True
    zero_init: bool = False
    optimizer: str = "configured"  # or "client", "native" (DeepSpeed's compiled Adam) or "none"
    zero: dict = field(default_factory=dict)
    extra: dict = field(default_factory=dict)

    def __str__(self):
        offload = self.offload and f"offload_{self.offload}{'' if self.pinned else '_unpinned'}"
        words = [f"zero{self.stage}", self.precision, offload, "init" * self.zero_init, self.optimizer]
        return "-".join(filter(None, [*words, *self.zero, *self.extra]))

    @property
    def dtype(self):
        return DTYPES[self.precision]

    def config(self):
        need_zero_options(*self.zero)
        if self.precision == "fp16" and not get_accelerator().is_fp16_supported():
            pytest.skip("this release of DeepSpeed has no fp16 on a CPU")
        zero = {
            "stage": self.stage,
            "reduce_bucket_size": 1_000_000,
            "allgather_bucket_size": 1_000_000,
            "stage3_param_persistence_threshold": 3000,
            **self.zero,
        }
        for part in {"": (), "both": ("optimizer", "param")}.get(self.offload, (self.offload,)):
            zero.setdefault(f"offload_{part}", {"device": "cpu", "pin_memory": self.pinned})
        config = {
            "train_micro_batch_size_per_gpu": 4,
            "steps_per_print": 10**9,
            "gradient_clipping": 0,  # At stage 0 it fails on a parameter without dimensions.
            "bf16": {"enabled": self.precision == "bf16"},
            "fp16": {"enabled": self.precision == "fp16", "loss_scale": 4},
            "zero_optimization": zero,
            "zero_force_ds_cpu_optimizer": False,
        }
        if self.optimizer in ("configured", "native"):
            params = {"lr": 0.01} | ({"torch_adam": True} if self.optimizer == "configured" else {})
            config["optimizer"] = {"type": "AdamW", "params": params}
            config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_min_lr": 0.005, "warmup_max_lr": 0.01}}
        return config | self.extra

    def model(self, seed=0, **sizes):
        torch.manual_seed(seed)
        init = deepspeed.zero.Init(config_dict_or_path=self.config()) if self.zero_init else contextlib.nullcontext()
        with init:
            return Net(**sizes)

    def start(self, model=None, **sizes):
        model = self.model(**sizes) if model is None else model
        client = scheduler = None
        if self.optimizer == "client":
            client = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], lr=0.01)
            scheduler = torch.optim.lr_scheduler.StepLR(client, 2)
        engine, optimizer, _, scheduler = deepspeed.initialize(
            model=model, optimizer=client, lr_scheduler=scheduler, config=self.config()
        )
        return Run(self, model, engine, optimizer, scheduler, client)

    def trained(self, model=None, steps=2, **sizes):
        run = self.start(model, **sizes)
        run.train(steps)
        return run


@dataclass
class Run:
    """Every handle that a user's script would still hold."""

    setup: Setup
    model: nn.Module
    engine: Any
    optimizer: Any
    scheduler: Any
    client: Any
    loss: Any = None
    steps: int = 0

    def train(self, steps=2):
        losses = []
        for _ in range(steps):
            with torch.set_grad_enabled(self.setup.optimizer != "none"):
                self.loss = self.engine(batch(self.steps))
            if self.setup.optimizer != "none":
                self.engine.backward(self.loss)
                step(self.engine)
            self.steps += 1
            losses.append(self.loss.item())
        return losses


def step(engine):
    with torch.no_grad():  # Without it, ZeRO-2 in DeepSpeed 0.18 fails on two CPU ranks.
        engine.step()
    finish_gathers()


def finish_gathers():
    """Before 0.19 DeepSpeed waits only for the last of several gathers. Gloo's barrier waits for them all."""
    if dist.get_world_size() > 1 and dist.get_backend() == "gloo":
        dist.barrier()


@functools.cache
def work_around_gloo():
    """What `step` does, for a framework's own loop. Otherwise it fails, or trains on what has not yet arrived."""
    from deepspeed_clean._compat import partitions  # Only here: the patch series is tested without the package.

    if deepspeed.__version__.startswith("0.18."):
        optimizer = deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer
        optimizer.step = torch.no_grad()(optimizer.step)

    if partitions.WAITS_ONLY_FOR_LAST_GATHER:
        gather = deepspeed.zero.Init._allgather_params_coalesced

        def gather_and_finish(*args, **kwargs):
            gather(*args, **kwargs)
            finish_gathers()

        deepspeed.zero.Init._allgather_params_coalesced = gather_and_finish


def batch(step=0, size=4, on=None):
    generator = torch.Generator().manual_seed(1000 * dist.get_rank() + step)
    return torch.randint(VOCABULARY, (size,), generator=generator).to(on or device())


def weights(model):
    """Needs every rank. Host copies of the weights, read in DeepSpeed's own way."""
    found = {}
    for name, param in model.named_parameters():
        with deepspeed.zero.GatheredParameters([param]):
            found[name] = param.detach().to("cpu", copy=True)
    return found


def masters(model):
    """Needs every rank. Host copies of the master weights, read in DeepSpeed's own way; frozen weights widened."""
    found = {name: weight.float() for name, weight in weights(model).items()}
    for name, param in model.named_parameters():
        if param.requires_grad:
            found[name] = deepspeed.utils.safe_get_full_fp32_param(param).detach().to("cpu", copy=True)
    return found


def assert_weights(model, expected, on=None):
    """The model holds exactly these weights, whole, without any help from DeepSpeed."""
    found = dict(model.named_parameters())
    assert found.keys() == expected.keys()
    for name, param in found.items():
        assert (param.dtype, param.shape) == (expected[name].dtype, expected[name].shape), name
        assert torch.equal(param.detach().cpu(), expected[name]), name
    if on is not None:
        assert {tensor.device for tensor in (*model.parameters(), *model.buffers())} == {torch.device(on)}
