"""A Lightning `Trainer` or `Fabric`, from the `lightning` package or from its two halves."""

from collections.abc import Callable
from typing import Any

from torch import nn

from .. import heap
from .._compat import HOST, anatomy, partitions
from ..engines import origin, registry
from . import overrides
from .framework import Framework, ManagedModel, add_engine, imported

_STRATEGIES = tuple(f"{top}.strategies.strategy:Strategy" for top in ("lightning.pytorch", "pytorch_lightning"))
_FABRICS = ("lightning.fabric", "lightning_fabric")


def _trainer_models(trainer: Any) -> list[ManagedModel]:
    """`fit`, `test` and `predict` each make an engine, and the strategy keeps only the last."""
    model, last = trainer.lightning_module, trainer.strategy.model
    if model is None:
        return []
    # Lightning moves the module to the host when a run ends.
    on_host = all(param.device == HOST and not partitions.is_partitioned(param) for param in model.parameters())
    found = [ManagedModel(model, on_host=on_host)]
    if anatomy.is_engine(last):
        earlier = [each for each in registry.find() if each is not last and anatomy.model_of(each) is model]
        for engine in (*earlier, last):
            add_engine(found, engine)
    return found


def _forget_trainer(trainer: Any) -> None:
    strategy = trainer.strategy
    if anatomy.is_engine(strategy.model):
        strategy.model = strategy.lightning_module
        strategy.optimizers, strategy.lr_scheduler_configs = [], []
        overrides.put(strategy, "save_checkpoint", _save_checkpoint)
    if strategy.lightning_module is not None:
        _update_properties(strategy.lightning_module)


def _save_checkpoint(strategy: Any, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """Without an engine, write an ordinary Lightning checkpoint."""
    if anatomy.is_engine(strategy.model):
        original(*args, **kwargs)
    else:
        base: Any = next(kind for kind in imported(*_STRATEGIES) if isinstance(strategy, kind))
        base.save_checkpoint(strategy, *args, **kwargs)


def _update_properties(root: nn.Module) -> None:
    """Lightning's modules record their `device` and `dtype`, and only `.to()` tells them of a change."""
    first = next((param for param in root.parameters() if param.is_floating_point()), None)
    mixins = imported(*(f"{top}.utilities.device_dtype_mixin:_DeviceDtypeModuleMixin" for top in _FABRICS))
    for module in root.modules():
        if first is not None and isinstance(module, mixins):
            vars(module).update(_device=first.device, _dtype=first.dtype)


def _wrappers(fabric: Any) -> dict[Any, Any]:
    """The modules that `fabric.setup` returned, with their engines. Searches the heap: Fabric keeps no list."""
    found = {}
    for wrapper in heap.instances(*imported(*(f"{top}.wrappers:_FabricModule" for top in _FABRICS))):
        if vars(wrapper).get("_strategy") is fabric.strategy:
            inner = wrapper._modules["_forward_module"]
            engine = inner if anatomy.is_engine(inner) else inner._modules.get("_orig_mod")  # From `torch.compile`.
            if anatomy.is_engine(engine):
                found[wrapper] = engine
    return found


def _fabric_models(fabric: Any) -> list[ManagedModel]:
    return _managed_among(fabric, heap.without_garbage(lambda: _wrappers(fabric), lambda found: len(found) > 1))


def _managed_among(fabric: Any, wrappers: dict[Any, Any]) -> list[ManagedModel]:
    found: list[ManagedModel] = []
    held = filter(anatomy.is_engine, [*wrappers.values(), vars(fabric.strategy).get("_deepspeed_engine")])
    for engine in sorted(held, key=origin.order):
        add_engine(found, engine)
    return found


def _forget_fabric(fabric: Any) -> None:
    if "_deepspeed_engine" not in vars(fabric.strategy):
        return
    wrappers = _wrappers(fabric)
    for managed in _managed_among(fabric, wrappers):
        if managed.model in fabric._callbacks:  # A LightningModule.
            fabric._callbacks.remove(managed.model)
            vars(managed.model)["_fabric_optimizers"] = []
        _update_properties(managed.model)
    for wrapper, engine in wrappers.items():
        wrapper._modules["_forward_module"] = registry.model_of(engine)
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
