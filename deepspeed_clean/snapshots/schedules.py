"""An engine's schedulers, and carrying their place and the learning rates to an engine that may have other groups."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from .. import heap
from .._compat import training_state
from ..engine.view import Engine
from ..errors import OptionError

_DEEPSPEEDS_PLACE = "last_batch_iteration"


def outside_schedulers(engine: Engine) -> list[object]:
    """Find the other schedulers on the optimizer.

    Trainers and scripts often keep the scheduler to themselves. Its optimizer may be a wrapper of ours.
    """
    if not engine.trains:
        return []
    own = {id(group) for group in engine.raw.optimizer.param_groups}
    return [
        scheduler
        for scheduler in heap.instances(*training_state.scheduler_classes())
        if scheduler is not engine.raw.lr_scheduler and not own.isdisjoint(map(id, _groups_of(scheduler)))
    ]


def _groups_of(scheduler: object) -> list[object]:
    optimizer = getattr(scheduler, "__dict__", {}).get("optimizer")
    return getattr(optimizer, "param_groups", None) or []


def _schedulers_of(engine: Engine) -> list[Any]:
    """Return those that are no part of another one, in an order that does not depend on the engine."""
    found = [each for each in (engine.raw.lr_scheduler, *outside_schedulers(engine)) if hasattr(each, "state_dict")]
    inner = [part for each in found for part in training_state.schedulers_inside(each)]
    return sorted((each for each in found if each not in inner), key=lambda each: type(each).__name__)


class Schedule:
    """The schedulers' state and each group's learning rate."""

    def __init__(self, engine: Engine, names: Sequence[frozenset[str]]) -> None:
        """`names` has the parameters of each group."""
        schedulers = _schedulers_of(engine)
        self._kinds = [type(each).__name__ for each in schedulers]
        self._states = [copy.deepcopy(each.state_dict()) for each in schedulers]
        self._names = list(names)
        self._rates: list[dict[str, Any]] = [
            {key: copy.copy(group[key]) for key in ("lr", "initial_lr") if key in group} for group in _groups(engine)
        ]

    def matching(self, engine: Engine) -> list[Any]:
        """Return an engine's schedulers, and raise unless they are of the same kinds."""
        schedulers = _schedulers_of(engine)
        kinds = [type(each).__name__ for each in schedulers]
        if kinds != self._kinds or len(set(kinds)) < len(kinds):
            raise OptionError(
                f"The snapshot has the schedulers {self._kinds}, and this engine {kinds}. They must be the same, "
                "and each of another class."
            )
        return schedulers

    def give_to(self, engine: Engine, names: Sequence[frozenset[str]], schedulers: list[Any]) -> None:
        """With other groups, each keeps its own base rate, and is as far along its schedule as the snapshot."""
        is_regrouped = list(names) != self._names
        for group, own in zip(_groups(engine), names, strict=True):
            rates = next(
                (rates for rates, old in zip(self._rates, self._names, strict=True) if own & old), self._rates[0]
            )
            if not is_regrouped:
                group.update(copy.deepcopy(rates))
            elif rates.get("initial_lr") and "initial_lr" in group:
                group["lr"] = group["initial_lr"] * (rates["lr"] / rates["initial_lr"])
        for scheduler, saved in zip(schedulers, self._states, strict=True):
            state = copy.deepcopy(saved)
            scheduler.load_state_dict(_with_own_groups(state, scheduler.state_dict()) if is_regrouped else state)
            if state.get(_DEEPSPEEDS_PLACE, -1) >= 0:  # These compute the rates from their own configuration.
                scheduler.step(state[_DEEPSPEEDS_PLACE])
            elif is_regrouped:
                training_state.note_rates(scheduler, [group["lr"] for group in _groups(engine)])


def _groups(engine: Engine) -> list[dict[str, Any]]:
    return engine.raw.optimizer.param_groups if engine.trains else []


def _with_own_groups(saved: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Return a scheduler's saved state, with the new scheduler's lists. Those have an entry for each group."""
    merged = dict(saved)
    for key, value in own.items():
        if (
            isinstance(value, list)
            and value
            and all(isinstance(each, dict) and "last_epoch" in each for each in value)
        ):
            merged[key] = list(map(_with_own_groups, saved[key], value))
        elif isinstance(value, list):
            merged[key] = value
    return merged
