"""A Lightning `Trainer` or `Fabric`, from the `lightning` package or from its two halves."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn

from .. import heap
from .._compat import HOST, anatomy, partitions
from ..engine import registry
from ..engine.model import Model
from ..engine.view import Engine, engines_among, oldest_first
from . import overrides
from .framework import Framework, add_engine, imported

if TYPE_CHECKING:
    from lightning import Fabric, Trainer
    from lightning.pytorch.strategies import DeepSpeedStrategy

_STRATEGIES = tuple(f"{top}.strategies.strategy:Strategy" for top in ("lightning.pytorch", "pytorch_lightning"))
_FABRICS = ("lightning.fabric", "lightning_fabric")


def _trainer_models(trainer: Trainer) -> list[Model]:
    """Return a Trainer's model with its engines.

    `fit`, `test` and `predict` each make an engine, and the strategy keeps only the last.
    """
    model, last = trainer.lightning_module, trainer.strategy.model
    if model is None:
        return []
    # Lightning moves the module to the host when a run ends.
    on_host = all(param.device == HOST and not partitions.is_partitioned(param) for param in model.parameters())
    found = [Model(model, [], on_host=on_host)]
    if anatomy.is_engine(last):
        earlier = [each for each in registry.find(on=model) if each.raw is not last]
        for engine in (*earlier, Engine(last)):
            add_engine(found, engine)
    return found


def _forget_trainer(trainer: Trainer) -> None:
    strategy = trainer.strategy
    if anatomy.is_engine(strategy.model):
        strategy.model = strategy.lightning_module
        strategy.optimizers, strategy.lr_scheduler_configs = [], []
        overrides.put(strategy, "save_checkpoint", _save_checkpoint)
    if strategy.lightning_module is not None:
        _update_properties(strategy.lightning_module)


def _save_checkpoint(
    strategy: DeepSpeedStrategy, original: Callable[..., None], /, *args: object, **kwargs: object
) -> None:
    """Write an ordinary Lightning checkpoint if there is no engine."""
    if anatomy.is_engine(strategy.model):
        original(*args, **kwargs)
    else:
        base: Any = next(kind for kind in imported(*_STRATEGIES) if isinstance(strategy, kind))
        base.save_checkpoint(strategy, *args, **kwargs)


def _update_properties(root: nn.Module) -> None:
    """Tell the modules where their weights are.

    Lightning's modules record their `device` and `dtype`, and only `.to()` tells them of a change.
    """
    first = next((param for param in root.parameters() if param.is_floating_point()), None)
    mixins = imported(*(f"{top}.utilities.device_dtype_mixin:_DeviceDtypeModuleMixin" for top in _FABRICS))
    for module in root.modules():
        if first is not None and isinstance(module, mixins):
            vars(module).update(_device=first.device, _dtype=first.dtype)


def _wrappers(fabric: Fabric) -> dict[nn.Module, nn.Module]:
    """Return the modules that `fabric.setup` returned, with their engines. Searches the heap: Fabric keeps no list."""
    found = {}
    for wrapper in heap.instances(*imported(*(f"{top}.wrappers:_FabricModule" for top in _FABRICS))):
        if vars(wrapper).get("_strategy") is fabric.strategy:
            inner = wrapper._modules["_forward_module"]
            engine = inner if anatomy.is_engine(inner) else inner._modules.get("_orig_mod")  # From `torch.compile`.
            if anatomy.is_engine(engine):
                found[wrapper] = engine
    return found


def _fabric_models(fabric: Fabric) -> list[Model]:
    return _managed_among(fabric, heap.without_garbage(lambda: _wrappers(fabric), lambda found: len(found) > 1))


def _managed_among(fabric: Fabric, wrappers: dict[nn.Module, nn.Module]) -> list[Model]:
    found: list[Model] = []
    held = engines_among([*wrappers.values(), vars(fabric.strategy).get("_deepspeed_engine")])
    for engine in oldest_first(held):
        add_engine(found, engine)
    return found


def _forget_fabric(fabric: Fabric) -> None:
    if "_deepspeed_engine" not in vars(fabric.strategy):
        return
    wrappers = _wrappers(fabric)
    for managed in _managed_among(fabric, wrappers):
        if managed.given in fabric._callbacks:  # A LightningModule.
            fabric._callbacks.remove(managed.given)
            vars(managed.given)["_fabric_optimizers"] = []
        _update_properties(managed.given)
    for wrapper, engine in wrappers.items():
        wrapper._modules["_forward_module"] = Engine(engine).model
        _update_properties(wrapper)
    fabric.strategy._deepspeed_engine = None
    fabric._models_setup = 0


TRAINER = Framework(
    "a Lightning Trainer",
    tuple(f"{top}.trainer.trainer:Trainer" for top in ("lightning.pytorch", "pytorch_lightning")),
    "_accelerator_connector",
    _trainer_models,
    _forget_trainer,
)
FABRIC = Framework(
    "a Lightning Fabric",
    tuple(f"{top}.fabric:Fabric" for top in _FABRICS),
    "_models_setup",
    _fabric_models,
    _forget_fabric,
)
