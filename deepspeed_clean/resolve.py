"""From whatever a user passes to the models and engines that it means. Every verb starts here."""

from dataclasses import dataclass, field, replace

from torch import nn

from . import heap
from .engine import registry, support
from .engine.model import Model
from .engine.view import Engine, State, unreleased
from .errors import OptionError
from .integrations import FRAMEWORKS
from .integrations.owners import FrameworkOwner


@dataclass
class Resolution:
    models: list[Model] = field(default_factory=list)  # In the caller's order, and so alike on every rank.
    owners: list[FrameworkOwner] = field(default_factory=list)  # The Trainers, Accelerators and Fabrics.


def resolve(thing: object) -> Resolution:
    """Return the models of an engine, a module, a framework's object, or a list of these."""
    found = Resolution()
    for item in thing if isinstance(thing, list | tuple) else [thing]:
        if isinstance(item, nn.Module):
            models = [Model.of(item)]
        else:
            found.owners.append(owner := _as_owner(item))
            models = list(map(_without_foreign_engines, owner.framework.models(item)))
        found.models += [model for model in models if not any(_covers(each, model) for each in found.models)]
    return found


def resolve_one(thing: object) -> Model:
    """Return the one model that the thing trains."""
    trained = [model for model in resolve(thing).models if model.purpose == "trained"]
    if len(trained) != 1:
        raise OptionError(f"This {type(thing).__name__} has {len(trained)} models. Pass one model, or its engine.")
    return trained[0]


def resolve_engine(verb: support.Verb, thing: object) -> Engine:
    """Return the running engine of the one model that the thing trains."""
    model = resolve_one(thing)
    if not model.running:  # The table may have a better reason than the lack of an engine.
        support.check(verb, model)
    return model.running_engine()


def _as_owner(thing: object) -> FrameworkOwner:
    for framework in FRAMEWORKS:
        if isinstance(thing, framework.classes()):
            return FrameworkOwner(thing, framework)
    accepted = ", ".join(each.description for each in FRAMEWORKS)
    given = f"the class {thing.__name__}" if isinstance(thing, type) else type(thing).__name__
    raise OptionError(f"Expected a DeepSpeed engine, a torch.nn.Module, {accepted}, or a list of these, not {given}.")


def _without_foreign_engines(model: Model) -> Model:
    """Let a framework's model stand for every engine on it, unless one of those is someone else's."""
    own = model.chosen or []
    has_foreign = heap.without_garbage(lambda: set(registry.find(State.RUNNING, on=model.given)).difference(own))
    return replace(model, chosen=unreleased(own) if has_foreign else None)


def _covers(earlier: Model, later: Model) -> bool:
    return earlier.given is later.given and earlier.chosen in (None, later.chosen)
