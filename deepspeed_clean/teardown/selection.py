"""What one `release()` covers: every engine if it has no argument, and the mode for each model."""

import dataclasses
import gc
import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from .._compat import partitions
from ..distributed import collectives
from ..engine import registry
from ..engine.model import Model
from ..engine.view import Engine, modules_in, oldest_first, parameters_in, without_engine
from ..errors import OptionError
from ..integrations import owners
from ..resolve import Resolution
from ..shards import guards, masters
from .options import Options, Weights, validate

_DROPPING = ("discard", "rank0")
_KEPT = {"discard": 0, "sharded": 1, "rank0": 2}  # The other modes keep more.


class Teardown(NamedTuple):
    model: Model
    options: Options


def named_in(mapping: Mapping[nn.Module | None, Weights]) -> dict[nn.Module, Weights]:
    """Return the modes by model. A key of None is passed over: that is a TRL trainer's `ref_model` under PEFT."""
    named: dict[nn.Module, Weights] = {}
    for key, mode in mapping.items():
        validate(mode)
        if key is not None and not isinstance(key, nn.Module):
            raise OptionError(f"The keys of weights= must be models or engines, not {type(key).__name__}.")
        model = None if key is None else without_engine(key)
        if model is not None and named.setdefault(model, mode) != mode:
            raise _conflict(model, named[model], mode)
    return named


def assign(
    models: list[Model], options: Options, named: dict[nn.Module, Weights], without_ranks: list[Model]
) -> list[Teardown]:
    """Choose each model's options. Refuse a mapping that names a stranger, or drops weights that it also keeps."""
    modes: dict[Model, Weights] = {}
    for key, mode in named.items():
        matches = [each for each in models if _is_same_model(key, each.given)]
        if not matches:
            raise OptionError(
                f"weights= names a {type(key).__name__} that is not one of the models being released. Nothing was "
                "changed. A key must be a whole model, or its engine."
            )
        for model in matches:
            if modes.setdefault(model, mode) != mode:
                raise _conflict(key, modes[model], mode)
    teardowns = [
        Teardown(each, _options_for(each, options, modes.get(each), each in without_ranks)) for each in models
    ]
    for outer, inner in itertools.permutations(teardowns, 2) if named else ():
        both = outer.options.weights, inner.options.weights
        if both[0] != both[1] and not set(both).isdisjoint(_DROPPING):
            modules = modules_in(inner.model.given)
            if modules and set(modules) <= set(modules_in(outer.model.given)):
                raise _conflict(modules[0], *both)
    return teardowns


def _is_same_model(key: nn.Module, model: nn.Module) -> bool:
    """Return whether they are one model, or one wraps the other and has no parameters of its own, as Fabric's does."""
    is_nested = model in modules_in(key) or key in modules_in(model)
    return is_nested and set(parameters_in(key)) == set(parameters_in(model))


def _conflict(model: nn.Module, *modes: Weights) -> OptionError:
    return OptionError(
        f"weights= asks for both {modes[0]!r} and {modes[1]!r} for one {type(model).__name__}, by itself or as a part "
        "of another model. Nothing was changed."
    )


def _options_for(model: Model, options: Options, named: Weights | None, has_no_ranks: bool) -> Options:
    mode = named or options.weights
    if mode == "auto":
        mode = "sharded" if has_no_ranks else "cpu" if model.on_host else "auto"
    elif model.purpose == "unlisted" and mode in _DROPPING and not named:  # They may be someone else's weights.
        mode = "sharded"
    master = options.master and model.purpose != "helper" and mode != "discard"
    return dataclasses.replace(options, weights=mode, master=master)


def in_safe_order(teardowns: list[Teardown]) -> list[int]:
    """Return the indices in order.

    A shared layer is placed by the last engine that has it, which must keep the most.
    """

    def kept(index: int) -> int:
        return _KEPT.get(teardowns[index].options.weights, len(_KEPT))

    indices = list(range(len(teardowns)))
    pairs = [(first, later) for first, later in itertools.combinations(indices, 2) if kept(first) > kept(later)]
    params = {index: set(parameters_in(teardowns[index].model.given)) for pair in pairs for index in pair}
    return sorted(indices, key=kept) if any(params[first] & params[later] for first, later in pairs) else indices


@dataclass
class _Everything(Resolution):
    stand_ins: list[Engine] = field(default_factory=list)  # Only this list keeps them.


def everything(named: list[nn.Module], options: Options) -> Resolution:
    """Return the models that have an engine, oldest first, and then those that await one or that are named."""
    gc.collect()  # Ranks collect at different times, and must find the same engines.
    found = _Everything(owners=owners.find(), stand_ins=registry.stand_ins(engines := registry.find()))
    engines = oldest_first([*engines, *found.stand_ins])
    if options.master:
        _check_order_is_known(engines)
    managed = [model for owner in found.owners for model in owner.framework.models(owner.instance)]
    for module in dict.fromkeys(engine.model for engine in engines):
        views = [each for each in managed if each.given is module]
        is_helper = {each.purpose for each in views} == {"helper"}
        found.models.append(Model(module, None, "helper" if is_helper else "trained", any(v.on_host for v in views)))
    covered = {module for model in found.models for module in modules_in(model.given)}
    waiting = {each.given for each in managed if each.given not in covered and _awaits_its_engine(each.given)}
    for module in sorted(waiting, key=lambda module: list(map(partitions.number_of, _shards(module)))):
        found.models.append(Model(module, purpose="unlisted"))
    found.models += [Model(module) for module in named if waiting.union(covered).isdisjoint(modules_in(module))]
    return found


def _shards(model: nn.Module) -> list[nn.Parameter]:
    return list(filter(partitions.is_partitioned, parameters_in(model)))


def has_lost_its_ranks(model: nn.Module) -> bool:
    """Return whether the shards' process group is gone.

    LLaMA-Factory, for one, destroys the default process group at the end of a run.
    """
    groups = set(map(partitions.group_of, _shards(model)))
    return any(group is not None and group.size() > 1 and collectives.members(group) is None for group in groups)


def _awaits_its_engine(model: nn.Module) -> bool:
    """Return whether the model was sharded as it loaded, rather than by a teardown."""
    return bool(_shards(model)) and not any(map(guards.is_sharded, modules_in(model)))


def _check_order_is_known(engines: list[Engine]) -> None:
    """Raise unless all ranks will take the engines in one order.

    In another order, a rank would join its master weights to those of another model of the same shape.
    """
    divided = [each for each in engines if any(part.ranks > 1 for part in masters.of(each.raw).values())]
    if any(count > 1 for count in Counter(each.order for each in divided).values()):
        raise OptionError(
            "With master=True the ranks must release their engines in the same order, and nothing shows in which "
            "these were made. Nothing was changed. Pass a list of them, or call patch() before they start."
        )
