"""What `release` needs to know of a framework."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import nn

from ..teardown.target import model_behind

# "helper": a reference or reward model, which is not trained. "stray": probably the owner's, but no longer listed.
Role = Literal["trained", "helper", "stray"]


@dataclass
class Holding:
    """A model, and the engines that one Trainer, Accelerator or Fabric has on it."""

    model: nn.Module
    role: Role = "trained"
    engines: list[Any] = field(default_factory=list)
    on_host: bool = False  # The framework has moved it there, so weights="auto" must not move it back.


@dataclass(frozen=True)
class Framework:
    description: str
    paths: tuple[str, ...]  # Of its classes, as "module:name".
    holdings: Callable[[Any], list[Holding]]  # In the same order on every rank, the main model first.
    forget: Callable[[Any], None]  # Drops the references to engines, once they are torn down.
    plugins: Callable[[Any], list[Any]] = lambda owner: []  # accelerate's `DeepSpeedPlugin`s that it has set up.

    @property
    def packages(self) -> set[str]:
        return {path.partition(".")[0] for path in self.paths}

    def classes(self) -> tuple[type, ...]:
        return imported(*self.paths)


def imported(*paths: str) -> tuple[type, ...]:
    """Those of the classes that have been imported. The others have no instances."""
    modules = ((sys.modules.get(module), name) for module, _, name in (path.partition(":") for path in paths))
    return tuple(vars(module)[name] for module, name in modules if module is not None and name in vars(module))


def add_engine(holdings: list[Holding], engine: Any, role: Role = "trained") -> None:
    """File an engine, destroyed or not, under its model."""
    if (model := model_behind(engine)) is None:
        return
    holding = next((each for each in holdings if each.model is model), None)
    if holding is None:
        holdings.append(holding := Holding(model, role))
    if all(engine is not known for known in holding.engines):
        holding.engines.append(engine)
