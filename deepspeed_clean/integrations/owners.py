"""The Trainers, Accelerators and Fabrics that hold engines: finding them, and finishing their release."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from torch import nn

from .. import heap
from ..engine.view import Engine, TeardownRecord, unreleased
from . import FRAMEWORKS, accelerate, accelerate_state
from .framework import Framework

if TYPE_CHECKING:
    from accelerate.utils import DeepSpeedPlugin


class FrameworkOwner(NamedTuple):
    instance: object
    framework: Framework


def find() -> list[FrameworkOwner]:
    """Return every owner, a Trainer before its Accelerator. Searches the heap, if a framework has been imported."""
    instances = heap.instances(*(kind for each in FRAMEWORKS for kind in each.classes()))
    return [
        FrameworkOwner(instance, framework)
        for framework in FRAMEWORKS
        for instance in framework.built_among(instances)
    ]


def finish_release(
    given: list[FrameworkOwner], models: Iterable[nn.Module], records: list[TeardownRecord], *, are_all: bool
) -> tuple[list[str], list[str]]:
    """Release the given owners, and those that the teardown of these models has left with no engine.

    Returns notes for the report, and advice that deserves a warning too.
    """
    ended = {*map(id, models), *(id(record.model) for record in records)}
    notes = [note for owner in given for note in owner.framework.notes(owner.instance)]
    plugins = [plugin for owner in given for plugin in _forget(owner)]
    others, unfinished = _holding(lambda engine: id(engine.model) in ended)
    for owner in others:
        notes += [f"The {type(owner.instance).__name__} that held the engine was released too."]
        notes += owner.framework.notes(owner.instance)
        plugins += _forget(owner)
    notes += [
        f"A {type(owner.instance).__name__} that held the engine has others that still run, so the framework's "
        "process-wide state stays. Pass it to deepspeed_clean.release to finish."
        for owner in unfinished[:1]
    ]
    # An owner that has been collected has left its settings behind. Its engine may be gone too.
    configs = [record.config for record in records] or [None]
    if are_all or plugins or any(config is None or accelerate_state.is_current(config) for config in configs):
        staying = accelerate.undo_process_state(plugins)
        notes += [] if unfinished else staying
    advice = [line for owner in (*given, *others) for line in owner.framework.advice(owner.instance)]
    return list(dict.fromkeys(notes)), list(dict.fromkeys(advice))


def release_those_of(was_released: Callable[[Engine], bool]) -> None:
    """Release each owner that had one of these engines and has none left, and undo the process-wide state."""
    accelerate.undo_process_state([plugin for owner in _holding(was_released)[0] for plugin in _forget(owner)])


def _holding(was_released: Callable[[Engine], bool]) -> tuple[list[FrameworkOwner], list[FrameworkOwner]]:
    """Return the owners of these engines: those that have no other left, and those that have."""
    done: list[FrameworkOwner] = []
    unfinished: list[FrameworkOwner] = []
    for owner in find():
        held = [engine for model in owner.framework.models(owner.instance) for engine in model.chosen or ()]
        running = set(unreleased(held))
        is_part = any(owner.instance is vars(each.instance).get("accelerator") for each in (*done, *unfinished))
        if any(map(was_released, set(held) - running)) and not is_part:
            (unfinished if running else done).append(owner)
    return done, unfinished


def _forget(owner: FrameworkOwner) -> list[DeepSpeedPlugin]:
    owner.framework.forget(owner.instance)
    return owner.framework.plugins(owner.instance)
