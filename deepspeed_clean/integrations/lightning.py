"""A Lightning `Trainer` or `Fabric`, from the `lightning` package or from its two halves."""

import gc
from collections.abc import Callable
from typing import Any

from torch import nn

from .._compat import census, engines, partitions
from .._compat.accelerator import HOST
from .._compat.census import is_engine
from ..teardown.target import model_behind
from . import overrides
from .framework import Framework, Holding, add_engine, imported

_STRATEGIES = tuple(f"{top}.strategies.strategy:Strategy" for top in ("lightning.pytorch", "pytorch_lightning"))
_FABRICS = ("lightning.fabric", "lightning_fabric")


def _trainer_holdings(trainer: Any) -> list[Holding]:
    """`fit`, `test` and `predict` each make an engine, and the strategy keeps only the last."""
    model, last = trainer.lightning_module, trainer.strategy.model
    if model is None:
        return []
    # Lightning moves the module to the host when a run ends.
    on_host = all(param.device == HOST and not partitions.is_partitioned(param) for param in model.parameters())
    found = [Holding(model, on_host=on_host)]
    if is_engine(last):
        earlier = [each for each in census.engines() if each is not last and engines.model_of(each) is model]
        for engine in (*earlier, last):
            add_engine(found, engine)
    return found


def _forget_trainer(trainer: Any) -> None:
    strategy = trainer.strategy
    if is_engine(strategy.model):
        strategy.model = strategy.lightning_module
        strategy.optimizers, strategy.lr_scheduler_configs = [], []
        overrides.put(strategy, "save_checkpoint", _save_checkpoint)
    if strategy.lightning_module is not None:
        _update_properties(strategy.lightning_module)


def _save_checkpoint(strategy: Any, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """Without an engine, write an ordinary Lightning checkpoint."""
    if is_engine(strategy.model):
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
    for wrapper in census.instances(*imported(*(f"{top}.wrappers:_FabricModule" for top in _FABRICS))):
        if vars(wrapper).get("_strategy") is fabric.strategy:
            inner = wrapper._modules["_forward_module"]
            engine = inner if is_engine(inner) else inner._modules.get("_orig_mod")  # From `torch.compile`.
            if is_engine(engine):
                found[wrapper] = engine
    return found


def _fabric_holdings(fabric: Any) -> list[Holding]:
    wrappers = _wrappers(fabric)
    if len(wrappers) > 1:  # Ranks must find the same engines, so one that only awaits collection cannot count.
        del wrappers
        gc.collect()
        wrappers = _wrappers(fabric)
    return _holdings_among(fabric, wrappers)


def _holdings_among(fabric: Any, wrappers: dict[Any, Any]) -> list[Holding]:
    found: list[Holding] = []
    held = filter(is_engine, [*wrappers.values(), vars(fabric.strategy).get("_deepspeed_engine")])
    for engine in sorted(held, key=engines.birth_order):
        add_engine(found, engine)
    return found


def _forget_fabric(fabric: Any) -> None:
    if "_deepspeed_engine" not in vars(fabric.strategy):
        return
    wrappers = _wrappers(fabric)
    for holding in _holdings_among(fabric, wrappers):
        if holding.model in fabric._callbacks:  # A LightningModule.
            fabric._callbacks.remove(holding.model)
            vars(holding.model)["_fabric_optimizers"] = []
        _update_properties(holding.model)
    for wrapper, engine in wrappers.items():
        wrapper._modules["_forward_module"] = model_behind(engine)
        _update_properties(wrapper)
    fabric.strategy._deepspeed_engine = None
    fabric._models_setup = 0


TRAINER = Framework(
    "a Lightning Trainer",
    tuple(f"{top}.trainer.trainer:Trainer" for top in ("lightning.pytorch", "pytorch_lightning")),
    _trainer_holdings,
    _forget_trainer,
)
FABRIC = Framework(
    "a Lightning Fabric", tuple(f"{top}.fabric:Fabric" for top in _FABRICS), _fabric_holdings, _forget_fabric
)
