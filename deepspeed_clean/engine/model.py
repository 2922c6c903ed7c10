"""A model, and the engines that a call on it concerns. `resolve()` makes these from what a user passes."""

import threading
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import nn

from .._compat import anatomy, parallel, parameters, partitions
from ..errors import DestroyedError, OptionError
from . import listing, registry
from .view import Engine, State, modules_in, oldest_first, parameters_in, unreleased

# "helper": a reference or reward model, which is not trained. "unlisted": it may be someone else's.
Purpose = Literal["trained", "helper", "unlisted"]


@dataclass(eq=False)
class Model:
    """A model for the length of one call. It looks for engines only when it must, which may search the heap."""

    given: nn.Module  # Never an engine, but perhaps a wrapper.
    chosen: list[Engine] | None = None  # The engines that were named. None stands for every engine on the model.
    purpose: Purpose = "trained"
    on_host: bool = False  # A framework has moved it there, so weights="auto" must not move it back.

    @classmethod
    def of(cls, module: nn.Module) -> "Model":
        """Return an engine's model with that engine alone, or any other module with every engine on it."""
        return cls(Engine(module).model, [Engine(module)]) if anatomy.is_engine(module) else cls(module)

    @cached_property
    def module(self) -> nn.Module:
        """Return the model without wrappers, which gives the weights their names."""
        return listing.unwrapped(self.given)

    @cached_property
    def all_engines(self) -> list[Engine]:
        """Return every engine in the process."""
        return registry.find()

    @cached_property
    def outermost(self) -> nn.Module:
        """Return the model itself, or the wrapper around it, such as `torch.compile`'s, that an engine was given."""
        if self.chosen is not None:
            return self.given
        model, params = self.given, set(parameters_in(self.given))
        for outer in (engine.model for engine in self.all_engines):
            if outer is not model and model in modules_in(outer) and params.issuperset(parameters_in(outer)):
                model = outer
        return model

    @cached_property
    def engines(self) -> list[Engine]:
        """Return the model's own engines that have not been released, oldest first."""
        if self.chosen is not None:
            return oldest_first(unreleased(self.chosen))
        inside = set(modules_in(self.outermost))
        found = [engine for engine in self.all_engines if engine.model in inside]
        if not found and any(map(parameters.has_engine_attributes, parameters_in(self.outermost))):
            found = registry.stand_ins(self.all_engines, self.outermost)
        return oldest_first(found)

    @cached_property
    def neighbours(self) -> list[Engine]:
        """Return the other running engines that have some of the model's parameters, oldest first."""
        others = [engine for engine in self.all_engines if engine.is_running and engine not in self.engines]
        params = set(parameters_in(self.given) if others else ())
        return oldest_first(engine for engine in others if not params.isdisjoint(engine.params))

    @property
    def running(self) -> list[Engine]:
        return [engine for engine in self.engines if engine.is_running]

    @property
    def current(self) -> list[Engine]:
        """Return the engines that manage the weights now: its running ones, or else its neighbours or stopped ones."""
        return self.running or self.neighbours or [each for each in self.engines if each.state is State.STOPPED]

    @property
    def needs_other_ranks(self) -> bool:
        """Return whether an engine manages the weights, or they are sharded."""
        return bool(self.current) or any(map(partitions.is_partitioned, self.module.parameters()))

    @property
    def is_layer(self) -> bool:
        """Return whether it is only a part of what other engines run."""
        if self.chosen is not None or self.engines or not self.neighbours:
            return False
        return {param for engine in self.neighbours for param in engine.params}.issuperset(parameters_in(self.given))

    @property
    def splits(self) -> list[str]:
        """Return the kinds of parallelism that leave this rank with only a part of the model."""
        kinds = [kind for engine in self.engines or self.neighbours for kind in engine.splits]
        return list(dict.fromkeys(kinds)) or parallel.splits(modules_in(self.given))

    @property
    def gpu(self) -> torch.device | int:
        """Return the argument for `torch.cuda.device`. A thread other than the main one starts on the first GPU."""
        if not torch.cuda.is_initialized() or threading.current_thread() is threading.main_thread():
            return -1
        return next((param.device for param in parameters_in(self.given) if param.is_cuda), -1)

    def running_engine(self) -> Engine:
        """Return the running engine that trains the model, or else the newest one that only runs it."""
        if self.chosen and not self.running:
            raise DestroyedError("This engine has been destroyed, or replaced by a newer one.")
        engines = [engine for engine in self.running if engine.trains] or self.running[-1:]
        if not engines:
            raise OptionError(
                "This model has no running DeepSpeed engine. Call deepspeed.initialize first. A Trainer starts its "
                "engine only in train() or fit(), so there use a callback, such as WatchCallback."
            )
        if len(engines) > 1:
            raise OptionError(f"This model has {len(engines)} running engines. Pass the engine that you mean.")
        return engines[0]
