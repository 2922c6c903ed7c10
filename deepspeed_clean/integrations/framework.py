"""What `release` needs to know of a framework."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import nn

from ..engines import registry

# "helper": a reference or reward model, which is not trained. "unlisted": it may be someone else's.
Role = Literal["trained", "helper", "unlisted"]


@dataclass
class ManagedModel:
    """A model, and the engines that one Trainer, Accelerator or Fabric has on it."""

    model: nn.Module
    role: Role = "trained"
    engines: list[Any] = field(default_factory=list)
    on_host: bool = False  # The framework has moved it there, so weights="auto" must not move it back.


@dataclass(frozen=True)
class Framework:
    description: str
    paths: tuple[str, ...]  # Of its classes, as "module:name".
    built_attribute: str  # An instance lacks it if its constructor raised before it could have an engine.
    managed_models: Callable[[Any], list[ManagedModel]]  # In the same order on every rank, the main model first.
    forget: Callable[[Any], None]  # Drops the references to engines, once they are torn down.
    plugins: Callable[[Any], list[Any]] = lambda owner: []  # accelerate's `DeepSpeedPlugin`s that it has set up.
    notes: Callable[[Any], list[str]] = lambda owner: []  # For the report. It is asked before `forget`.
    advice: Callable[[Any], list[str]] = lambda owner: []  # For the report, and as warnings.

    @property
    def packages(self) -> set[str]:
        return {path.partition(".")[0] for path in self.paths}

    def classes(self) -> tuple[type, ...]:
        return imported(*self.paths)

    def built_among(self, objects: list[Any]) -> list[Any]:
        return [each for each in objects if isinstance(each, self.classes()) and self.built_attribute in vars(each)]


def imported(*paths: str) -> tuple[type, ...]:
    """Those of the classes that have been imported. The others have no instances."""
    modules = ((sys.modules.get(module), name) for module, _, name in (path.partition(":") for path in paths))
    return tuple(vars(module)[name] for module, name in modules if module is not None and name in vars(module))


def add_engine(models: list[ManagedModel], engine: Any, role: Role = "trained") -> None:
    """File an engine, destroyed or not, under its model."""
    if (model := registry.model_of(engine)) is None:
        return
    managed = next((each for each in models if each.model is model), None)
    if managed is None:
        models.append(managed := ManagedModel(model, role))
    if all(engine is not known for known in managed.engines):
        managed.engines.append(engine)
