"""What `resolve` and `release` need to know of a framework."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

from ..engine.model import Model, Purpose
from ..engine.view import Engine


@dataclass(frozen=True)
class Framework:
    description: str
    paths: tuple[str, ...]  # Of its classes, as "module:name".
    built_attribute: str  # An instance lacks it if its constructor raised before it could have an engine.
    models: Callable[
        [object], list[Model]
    ]  # With its own engines, in the same order on every rank, the main model first.
    forget: Callable[[object], None]  # Drops the references to engines, once they are torn down.
    plugins: Callable[[object], list[object]] = lambda owner: []  # accelerate's `DeepSpeedPlugin`s that it has set up.
    notes: Callable[[object], list[str]] = lambda owner: []  # For the report. It is asked before `forget`.
    advice: Callable[[object], list[str]] = lambda owner: []  # For the report, and as warnings.

    @property
    def packages(self) -> set[str]:
        return {path.partition(".")[0] for path in self.paths}

    def classes(self) -> tuple[type, ...]:
        return imported(*self.paths)

    def built_among(self, objects: list[object]) -> list[object]:
        return [each for each in objects if isinstance(each, self.classes()) and self.built_attribute in vars(each)]


def imported(*paths: str) -> tuple[type, ...]:
    """Return those of the classes that have been imported. The others have no instances."""
    modules = ((sys.modules.get(module), name) for module, _, name in (path.partition(":") for path in paths))
    return tuple(vars(module)[name] for module, name in modules if module is not None and name in vars(module))


def add_engine(models: list[Model], engine: Engine, purpose: Purpose = "trained") -> None:
    """File an engine, destroyed or not, under its model."""
    if not engine.has_model:
        return
    model = next((each for each in models if each.given is engine.model), None)
    if model is None:
        models.append(model := Model(engine.model, [], purpose))
    model.chosen = list(dict.fromkeys([*(model.chosen or ()), engine]))
