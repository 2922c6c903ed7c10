"""An `Accelerator`: the engines that it prepared, and its life after them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import nn

from .. import heap
from .._compat import anatomy, modules, partitions
from ..engine import registry
from ..engine.model import Model
from ..engine.view import Engine, State, engines_among, oldest_first
from ..errors import NoWeightsError
from . import accelerate_state, overrides
from .framework import Framework, add_engine

if TYPE_CHECKING:
    from accelerate import Accelerator
    from accelerate.utils import DeepSpeedPlugin


def prepared_engines(accelerator: Accelerator) -> list[Engine]:
    wrapped = getattr(vars(accelerator).get("deepspeed_engine_wrapped"), "engine", None)
    return engines_among([wrapped, *accelerator._models])


def was_prepared(engine: Engine) -> bool:
    """Return whether some Accelerator made the engine. A released one does not say."""
    return bool(vars(engine.raw).get("_is_accelerate_prepared"))


def plugins(accelerator: Accelerator) -> list[DeepSpeedPlugin]:
    return accelerate_state.plugins_in(vars(accelerator.state)) if is_for_deepspeed(accelerator) else []


def _models(accelerator: Accelerator) -> list[Model]:
    models: list[Model] = []
    for engine in prepared_engines(accelerator):
        add_engine(models, engine)
    for engine in oldest_first(heap.without_garbage(lambda: _unlisted(accelerator))):
        add_engine(models, engine, "unlisted")
    return models


def _unlisted(accelerator: Accelerator) -> list[Engine]:
    """Return the engines that `free_memory()` took off the list. They are known by their configuration object."""
    configs = [plugin.deepspeed_config for plugin in plugins(accelerator)]
    configs.append(vars(accelerator).get("deepspeed_config", object()))
    found = [
        engine
        for engine in registry.find()
        if was_prepared(engine) and any(anatomy.config_of(engine.raw) is each for each in configs)
    ]
    listed = set(prepared_engines(accelerator))
    if any(engine not in listed for engine in found):
        listed.update(engine for other in _all() for engine in prepared_engines(other))
    return [engine for engine in found if engine not in listed]


def _all() -> list[Accelerator]:
    return ACCELERATOR.built_among(heap.instances(*ACCELERATOR.classes()))


def counters_for(engine: Engine) -> list[tuple[object, tuple[str, ...]]]:
    """Return the objects and attributes in which an Accelerator keeps its place in this engine's accumulation."""
    owners = [each for each in _all() if engine in prepared_engines(each)] if was_prepared(engine) else []
    return [root for each in owners for root in ((each, ("step",)), (each.gradient_state, ("sync_gradients",)))]


def restart_accumulation(engine: Engine) -> None:
    """Have the Accelerator of this engine, if there is one, count its micro-batches from the start of a step."""
    for holder, names in counters_for(engine):
        if "step" in names:
            vars(holder)["step"] = 0


def is_for_deepspeed(accelerator: Accelerator) -> bool:
    return "deepspeed_engine_wrapped" in vars(accelerator)


def _active() -> list[Accelerator]:
    """Return the DeepSpeed Accelerators that have not been released. Searches the heap."""
    return [each for each in _all() if is_for_deepspeed(each) and not overrides.is_set(each, "prepare")]


def forget(accelerator: Accelerator, plugin: DeepSpeedPlugin | None = None) -> None:
    """Drop the engines, and stop depending on the process-wide state until the next model is prepared."""
    if not is_for_deepspeed(accelerator):
        return
    accelerator.deepspeed_engine_wrapped = None
    accelerator._models, accelerator._optimizers, accelerator._schedulers = [], [], []
    accelerator.step = 0
    accelerator.state = accelerate_state.private_copy(accelerator.state, plugin)
    overrides.put(accelerator, "prepare", _prepare)
    overrides.put(accelerator, "get_state_dict", _get_state_dict)


def make_way() -> None:
    """Empty the shared state for a new Accelerator. Those that use it keep a copy, and so their own plugins."""
    if accelerate_state.plugins_in(accelerate_state.shared()):
        for accelerator in _active():
            accelerator.state = accelerate_state.private_copy(accelerator.state)
        accelerate_state.shared().clear()


def resume(accelerator: Accelerator) -> None:
    overrides.remove(accelerator, "prepare")
    accelerate_state.publish(accelerator.state)


def _prepare(
    accelerator: Accelerator, original: Callable[..., object], /, *things: object, **options: object
) -> object:
    if any(isinstance(thing, nn.Module) for thing in things):
        resume(accelerator)
    return original(*things, **options)


def _get_state_dict(
    accelerator: Accelerator, original: Callable[..., object], /, model: nn.Module, unwrap: bool = True
) -> object:
    """Return a model's weights.

    Under ZeRO-3 accelerate asks the engine to gather the weights, which a released model has whole.
    """
    if anatomy.is_engine(model) and Engine(model).state is State.RELEASED:
        model = Engine(model).model
    if anatomy.is_engine(model) or modules.has_zero3_engine(model):
        return original(model, unwrap)
    if any(map(partitions.is_partitioned, model.parameters())):
        raise NoWeightsError("This model's weights are sharded. Call deepspeed_clean.release(model) on every rank.")
    return model.state_dict()


def undo_process_state(plugins: list[DeepSpeedPlugin]) -> list[str]:
    """Undo what these released plugins and the current one set, unless another Accelerator uses it. Returns notes."""
    plugins = [*plugins, *accelerate_state.plugins_in(accelerate_state.shared())]
    if not plugins:
        return []
    users = heap.without_garbage(_active)
    if not any(map(_may_shard, users)):
        accelerate_state.stop_sharding_new_models(plugins)
    if users:
        return [
            f"accelerate's process-wide DeepSpeed state stays, because {len(users)} other Trainer(s) or "
            "Accelerator(s) use it. It goes when the last of them is released."
        ]
    accelerate_state.reset()
    return []


def _may_shard(accelerator: Accelerator) -> bool:
    """Return whether the Accelerator runs ZeRO-3, or has yet to load and prepare its model."""
    stages = [engine.stage for engine in prepared_engines(accelerator)]
    return not stages or 3 in stages


ACCELERATOR = Framework(
    "an accelerate Accelerator", ("accelerate.accelerator:Accelerator",), "_models", _models, forget, plugins
)
