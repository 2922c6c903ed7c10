"""An optimizer without its engine: taken off by hand, or left when the engine was collected.

Its hooks still run, and it still has the master weights.
"""

from typing import Any

from torch import nn

from .._compat import anatomy, orphans
from . import registry


def take_back_optimizer(engine: Any, existing: list[Any]) -> None:
    """Undo `engine.optimizer = None`, if that optimizer still exists. Only then it searches the heap."""
    state, model = vars(engine), anatomy.model_of(engine)
    had_one = anatomy.stage_of(engine) > 0 or anatomy.trains(engine)
    if model is not None and state.get("optimizer") is None and had_one:
        own = set(model.parameters())
        if candidates := [each for each in orphans.find(existing) if own.intersection(orphans.parameters_of(each))]:
            state["optimizer"] = max(candidates, key=anatomy.birth_order)


def stand_ins(existing: list[Any], within: nn.Module | None = None) -> list[Any]:
    """Engines for the optimizers that have none, or for those of one model. The registry has them while they exist."""
    existing = [engine for engine in existing if registry.model_of(engine) is not None]
    taken = {param for engine in existing for param in registry.parameters_in(engine)}
    wanted = None if within is None else set(registry.parameters_in(within))
    made = []
    for orphan in filter(orphans.is_attached, orphans.find(existing)):
        params = set(orphans.parameters_of(orphan))
        if params and params.isdisjoint(taken) and (wanted is None or params <= wanted):
            made.append(orphans.stand_in(orphan, orphans.model_of(orphan) if within is None else within))
            registry.add_stand_in(made[-1])
    return made
