"""The model whose weights a call moves, its engines, and the round with which every such call begins."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import nn

from .._compat import anatomy, features, partitions
from ..diagnose import owners
from ..engines import State, origin, registry
from ..errors import NoWeightsError, OptionError, RankError
from ..integrations import FRAMEWORKS, framework_of
from ..ranks import RankAgreement, collectives
from ..ranks.streams import Synchronization
from ..weights import listing, location, splits
from ..weights.listing import Weight


@dataclass(frozen=True)
class Subject:
    model: nn.Module  # Without wrappers.
    engines: list[Any]  # From old to new.

    def weights(self, timeout: float) -> list[Weight]:
        if any(map(anatomy.emptied_parameters, self.engines)):
            raise NoWeightsError("This engine's parameters are empty. After offload_states(), call reload_states().")
        if any(map(features.is_generating, self.engines)):
            raise OptionError("This hybrid engine has rearranged its weights to generate. Call engine.train() first.")
        owners.make_readable(self.model, self.engines, owners.WEIGHTS)
        return splits.whole_model(self.model, self.engines, timeout)

    def wait_for_updates(self, timeout: float) -> None:
        if not Synchronization().ends_within(timeout):
            raise RankError(
                f"The GPU was still busy after {timeout:g} s. A collective may be waiting for another rank."
            )
        for engine in self.engines:
            features.wait_for_updates(engine)


def of(thing: Any) -> Subject:
    if isinstance(thing, list | tuple) and len(thing) == 1:
        return of(thing[0])
    given = [thing] if anatomy.is_engine(thing) else []
    if (framework := None if isinstance(thing, nn.Module) else framework_of(thing)) is not None:
        trained = [each for each in framework.managed_models(thing) if each.role == "trained"]
        if len(trained) != 1:
            raise OptionError(f"This {type(thing).__name__} has {len(trained)} models. Pass the model or its engine.")
        thing, given = trained[0].model, trained[0].engines
    if not isinstance(thing, nn.Module):
        accepted = ", ".join(each.description for each in FRAMEWORKS)
        raise OptionError(
            f"Pass one model, not a {type(thing).__name__}: a DeepSpeed engine, a torch.nn.Module, {accepted}."
        )
    model = listing.unwrapped(thing)
    engines = [each for each in given if registry.state_of(each) is State.RUNNING] or engines_on(model)
    if State.RELEASING in map(registry.state_of, engines) or any(map(location.is_marked, model.parameters())):
        raise OptionError("This model's teardown has not finished. Call deepspeed_clean.release(model) first.")
    return Subject(model, engines)


def engines_on(model: nn.Module) -> list[Any]:
    params = set(model.parameters())
    engines = [each for each in registry.find() if not params.isdisjoint(registry.parameters_in(each))]
    current = [each for each in engines if registry.state_of(each) in (State.RUNNING, State.RELEASING)]
    return sorted(current or [each for each in engines if registry.state_of(each) is State.STOPPED], key=origin.order)


def check_flags(**flags: Any) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise OptionError(f"{name} must be True or False, not {value!r}.")


def checksum(entries: Any) -> int:
    return zlib.crc32(repr(entries).encode())


def layout_of(weights: Sequence[Weight]) -> int:
    """The same on the ranks of one model. ZeRO-3's numbers tell apart two models of one architecture."""
    numbers = (None if each.split or each.tensor is None else partitions.number_of(each.tensor) for each in weights)
    return checksum(
        [(w.name, w.kind == "derived" or w.shape, w.dtype, n) for w, n in zip(weights, numbers, strict=True)]
    )


def meet(agreement: RankAgreement, call: str, layout: int, groups: Sequence[dist.ProcessGroup]) -> bool:
    """Needs every rank. Raises unless all make one call on one model. Returns whether the groups are even."""

    def decide(messages: dict[int, Any]) -> tuple[bool, bool]:
        states: dict[str, list[Any]] = {}
        for _, found in messages.values():
            for name, state in found.items():
                states.setdefault(name, []).append(state)
        return len({each for each, _ in messages.values()}) == 1, all(map(collectives.are_even, states.values()))

    states = {collectives.name_of(group): collectives.state_of(group) for group in groups}
    is_one_model, are_even = agreement.agree(call, (layout, states), decide)
    if not is_one_model:
        raise RankError("The ranks passed different models. Nothing was changed.")
    return bool(are_even)
