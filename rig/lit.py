"""Real Lightning Trainers and Fabrics. On a GPU they run Lightning's own DeepSpeed strategy, unchanged."""

import functools
import tempfile

import lightning
import torch
import torch.distributed as dist
from lightning.fabric import strategies as fabric_strategies
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch import strategies

from .ranks import HAS_GPU
from .training import Net, batch


class Module(lightning.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.net = Net(width=701, depth=2)

    def training_step(self, tokens):
        return self.net(tokens)

    def test_step(self, tokens):
        self.log("loss", self.net(tokens))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([param for param in self.parameters() if param.requires_grad], lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


class _StartedRanks(LightningEnvironment):
    """The test's processes exist already, and have found each other."""

    creates_processes_externally = True

    def world_size(self):
        return dist.get_world_size()

    def global_rank(self):
        return dist.get_rank()

    def teardown(self):
        """The base class would delete WORLD_SIZE."""


def strategy_class(package=strategies):
    """Lightning's own class, for ranks that exist already. On a CPU, which it refuses, its set-up is skipped."""

    class Strategy(package.DeepSpeedStrategy):
        root_device = torch.device("cpu", 0)

        def setup_environment(self):
            if package is fabric_strategies:
                self._format_config()

    kind = package.DeepSpeedStrategy if HAS_GPU else Strategy
    return functools.partial(kind, cluster_environment=_StartedRanks())


def _strategy(package, stage):
    return strategy_class(package)(stage=stage, allgather_bucket_size=10**6, reduce_bucket_size=10**6)


def _hardware():
    nodes = dist.get_world_size() if HAS_GPU and torch.cuda.device_count() == 1 else 1  # As NCCL is told.
    return {"accelerator": "cuda" if HAS_GPU else "cpu", "devices": dist.get_world_size() // nodes, "num_nodes": nodes}


def trainer(stage, **changes):
    return lightning.Trainer(
        strategy=_strategy(strategies, stage),
        precision="bf16-true",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
        default_root_dir=tempfile.mkdtemp(),
        **_hardware() | changes,
    )


def loader(steps=2):
    return torch.utils.data.DataLoader(batch(size=4 * steps, on="cpu"), batch_size=4)


def fitted(stage, module=None):
    made = trainer(stage)
    made.fit(Module() if module is None else module, loader())
    assert made.strategy.deepspeed_engine.zero_optimization_stage() == stage
    return made


def fabric(stage):
    made = lightning.Fabric(strategy=_strategy(fabric_strategies, stage), precision="bf16-true", **_hardware())
    made.launch()
    return made


def train(fabric, model):
    """Returns the handles: Fabric's module and optimizer, and the loss."""
    optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], lr=0.01)
    wrapped, optimizer = fabric.setup(model, optimizer)
    for step in range(2):
        loss = wrapped(batch(step))
        fabric.backward(loss)
        optimizer.step()
    return wrapped, optimizer, loss
