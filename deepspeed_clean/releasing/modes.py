"""The options for each model of one call, when `weights=` may name a mode for each."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from .._compat import anatomy
from ..engines import registry
from ..errors import OptionError
from ..teardown.options import Options, Weights, validate
from .selection import Subject

_DROPPING = ("discard", "rank0")
_KEPT = {"discard": 0, "sharded": 1, "rank0": 2}  # The other modes keep more.


class Teardown(NamedTuple):
    thing: nn.Module
    options: Options


def named_in(mapping: Mapping[Any, Any]) -> dict[nn.Module, Weights]:
    """By model. A key of None is passed over: that is a TRL trainer's `ref_model` under PEFT."""
    named: dict[nn.Module, Weights] = {}
    for key, mode in mapping.items():
        validate(mode)
        if key is not None and not isinstance(key, nn.Module):
            raise OptionError(f"The keys of weights= must be models or engines, not {type(key).__name__}.")
        model = registry.model_of(key) if anatomy.is_engine(key) else key
        if model is not None and named.setdefault(model, mode) != mode:
            raise _conflict(model, named[model], mode)
    return named


def assign(subjects: list[Subject], options: Options, named: dict[nn.Module, Weights]) -> list[Teardown]:
    """Refuses a mapping that names a stranger, or that would drop weights which it also keeps."""
    modes: dict[int, Weights] = {}
    for key, mode in named.items():
        matches = [each for each in subjects if each.model is not None and _is_same_model(key, each.model)]
        if not matches:
            raise OptionError(
                f"weights= names a {type(key).__name__} that is not one of the models being released. Nothing was "
                "changed. A key must be a whole model, or its engine."
            )
        for subject in matches:
            if modes.setdefault(id(subject), mode) != mode:
                raise _conflict(key, modes[id(subject)], mode)
    teardowns = [Teardown(each.thing, _options_for(each, options, modes.get(id(each)))) for each in subjects]
    for outer, inner in itertools.permutations(teardowns, 2) if named else ():
        both = outer.options.weights, inner.options.weights
        if both[0] != both[1] and not set(both).isdisjoint(_DROPPING):
            modules = registry.modules_in(inner.thing)
            if modules and set(modules) <= set(registry.modules_in(outer.thing)):
                raise _conflict(modules[0], *both)
    return teardowns


def _is_same_model(key: nn.Module, model: nn.Module) -> bool:
    """Or a wrapper of it with no parameters of its own, such as `torch.compile`'s or Fabric's, or the reverse."""
    is_nested = model in registry.modules_in(key) or key in registry.modules_in(model)
    return is_nested and set(registry.parameters_in(key)) == set(registry.parameters_in(model))


def _conflict(model: nn.Module, *modes: Weights) -> OptionError:
    return OptionError(
        f"weights= asks for both {modes[0]!r} and {modes[1]!r} for one {type(model).__name__}, by itself or as a part "
        "of another model. Nothing was changed."
    )


def _options_for(subject: Subject, options: Options, named: Weights | None) -> Options:
    mode = named or options.weights
    if mode == "auto":
        mode = subject.auto
    elif subject.role == "unlisted" and mode in _DROPPING and not named:  # They may be someone else's weights.
        mode = "sharded"
    master = options.master and subject.role != "helper" and mode != "discard"
    return dataclasses.replace(options, weights=mode, master=master)


def in_safe_order(teardowns: list[Teardown]) -> list[int]:
    """Their indices. A shared layer is placed by the last engine that has it, so that one must keep the most."""

    def kept(index: int) -> int:
        return _KEPT.get(teardowns[index].options.weights, len(_KEPT))

    indices = list(range(len(teardowns)))
    pairs = [(first, later) for first, later in itertools.combinations(indices, 2) if kept(first) > kept(later)]
    params = {index: set(registry.parameters_in(teardowns[index].thing)) for pair in pairs for index in pair}
    return sorted(indices, key=kept) if any(params[first] & params[later] for first, later in pairs) else indices
