"""What one call of `release()` covers, in the same order on every rank."""

import gc
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from .. import heap
from .._compat import anatomy, partitions
from ..engines import State, lost_parts, origin, registry
from ..errors import OptionError
from ..integrations import FRAMEWORKS, framework_of, owners
from ..integrations.framework import ManagedModel, Role, add_engine
from ..integrations.owners import Owner
from ..ranks import collectives
from ..teardown.options import Options, Weights
from ..weights import guards, masters


@dataclass
class Subject:
    """What one teardown is given: an engine, or a model with every engine on it."""

    thing: Any
    model: nn.Module | None
    role: Role = "trained"
    auto: Weights = "auto"  # What weights="auto" means for it.


@dataclass
class Selection:
    description: str
    subjects: list[Subject] = field(default_factory=list)
    owners: list[Owner] = field(default_factory=list)
    stand_ins: list[Any] = field(default_factory=list)  # Only this list keeps them.


def of(thing: Any) -> Selection:
    """In the caller's order."""
    chosen = Selection(f"This {type(thing).__name__}")
    for item in thing if isinstance(thing, list | tuple) else [thing]:
        if isinstance(item, nn.Module):
            found = [Subject(item, registry.model_of(item) if anatomy.is_engine(item) else item)]
        elif (framework := framework_of(item)) is not None:
            chosen.owners.append(Owner(item, framework))
            found = [subject for managed in framework.managed_models(item) for subject in _subjects(managed)]
        else:
            accepted = ", ".join(each.description for each in FRAMEWORKS)
            given = f"the class {item.__name__}" if isinstance(item, type) else type(item).__name__
            raise OptionError(
                f"Cannot release {given}. Pass one of: a DeepSpeed engine, a torch.nn.Module, {accepted}, or a list "
                "of these. With no argument, every engine is released."
            )
        covered = {id(subject.thing) for subject in chosen.subjects}
        chosen.subjects += [each for each in found if covered.isdisjoint((id(each.thing), id(each.model)))]
    return chosen


def _subjects(managed: ManagedModel) -> list[Subject]:
    """The model, which stands for every engine on it, unless one of those is someone else's."""
    things: list[Any] = [managed.model]
    if heap.without_garbage(lambda: set(registry.find(State.RUNNING, on=managed.model)) - set(managed.engines)):
        things = sorted(registry.unreleased(managed.engines), key=origin.order)
    return [Subject(thing, managed.model, managed.role, "cpu" if managed.on_host else "auto") for thing in things]


def everything(named: list[nn.Module], options: Options) -> Selection:
    """Oldest engine first, then the named models that have none. Models that were released before are left alone."""
    gc.collect()  # Ranks collect at different times, and must find the same engines.
    chosen = Selection("This process", owners=owners.find())
    chosen.stand_ins = lost_parts.stand_ins(engines := registry.find())
    engines = sorted([*engines, *chosen.stand_ins], key=origin.order)
    if options.master:
        _check_order_is_known(engines)
    with_engines: list[ManagedModel] = []
    for engine in engines:
        add_engine(with_engines, engine)
    managed = [each for owner in chosen.owners for each in owner.framework.managed_models(owner.instance)]

    for model in (each.model for each in with_engines):
        views = [each for each in managed if each.model is model]
        subject = Subject(model, model, "helper" if {each.role for each in views} == {"helper"} else "trained")
        if _has_lost_its_ranks(model):
            subject.auto = "sharded"
        elif any(each.on_host for each in views):
            subject.auto = "cpu"
        chosen.subjects.append(subject)

    covered = {module for each in with_engines for module in registry.modules_in(each.model)}
    waiting = {each.model for each in managed if each.model not in covered and _awaits_its_engine(each.model)}
    for model in sorted(waiting, key=lambda model: list(map(partitions.number_of, _shards(model)))):
        chosen.subjects.append(Subject(model, model, "unlisted", "sharded" if _has_lost_its_ranks(model) else "auto"))
    idle = [model for model in named if waiting.union(covered).isdisjoint(registry.modules_in(model))]
    chosen.subjects += [Subject(model, model) for model in idle]
    return chosen


def _shards(model: nn.Module) -> list[nn.Parameter]:
    return list(filter(partitions.is_partitioned, registry.parameters_in(model)))


def _has_lost_its_ranks(model: nn.Module) -> bool:
    """LLaMA-Factory, for one, destroys the default process group at the end of a run."""
    groups = set(map(partitions.group_of, _shards(model)))
    return any(group is not None and group.size() > 1 and collectives.members(group) is None for group in groups)


def _awaits_its_engine(model: nn.Module) -> bool:
    """Whether it was sharded as it loaded, rather than by a teardown."""
    return bool(_shards(model)) and not any(map(guards.is_sharded, registry.modules_in(model)))


def _check_order_is_known(engines: list[Any]) -> None:
    """In another order, a rank would join its master weights to those of another model of the same shape."""
    divided = [each for each in engines if any(part.ranks > 1 for part in masters.of(each).values())]
    if any(count > 1 for count in Counter(map(origin.order, divided)).values()):
        raise OptionError(
            "With master=True the ranks must release their engines in the same order, and nothing shows in which "
            "these were made. Nothing was changed. Pass a list of them, or call patch() before they start."
        )
