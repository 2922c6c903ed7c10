"""`release()`: the teardown of an engine, of a model, or of all that a framework's object holds."""

import dataclasses
from datetime import timedelta
from typing import Any

from torch import nn

from . import heap
from ._compat import anatomy
from .engines import State, registry
from .engines.tombstone import TeardownRecord
from .errors import OptionError
from .integrations import FRAMEWORKS, accelerate, framework_of
from .integrations.framework import Framework, ManagedModel
from .ranks import DEFAULT_TIMEOUT
from .reports import TeardownReport, format_bytes
from .teardown import frames, runner
from .teardown.options import Options, Weights, validate


def release(
    thing: Any, *, weights: Weights = "auto", master: bool = False, timeout: float | timedelta = DEFAULT_TIMEOUT
) -> TeardownReport:
    """Needs every rank whenever weights are gathered. Tears down every engine of the thing.

    Args:
        thing: A DeepSpeed engine, a model, a transformers or TRL Trainer, an Accelerator, or a Lightning Trainer or
            Fabric.
        weights: Where the weights go: "auto", "device", "cpu", "rank0", "sharded" or "discard".
        master: Hand back the optimizer's fp32 master weights in place of the 16-bit ones.
        timeout: How many seconds to wait for the other ranks at any one point.
    """
    if isinstance(thing, nn.Module):
        return runner.tear_down(thing, weights=weights, master=master, timeout=timeout)
    if (framework := framework_of(thing)) is None:
        accepted = ", ".join(each.description for each in FRAMEWORKS)
        given = f"the class {thing.__name__}" if isinstance(thing, type) else type(thing).__name__
        raise OptionError(f"Cannot release {given}. Pass one of: a DeepSpeed engine, a torch.nn.Module, {accepted}.")
    report, records = _release_owner(thing, framework, validate(weights, master, timeout))
    for record in records:  # Only now, when this package no longer refers to the models.
        record.let_go_of_model()
    return report


def _release_owner(owner: Any, framework: Framework, options: Options) -> tuple[TeardownReport, list[TeardownRecord]]:
    models = framework.managed_models(owner)
    frames.clear_inside({id(owner)}, framework.packages)
    results = [runner.run(thing, _options_for(managed, options)) for managed in models for thing in _things(managed)]
    framework.forget(owner)
    plugins = framework.plugins(owner)
    notes = accelerate.undo_process_state(plugins) if plugins else []
    if not results:
        results = [runner.run(nn.Module(), options)]
        notes.append(f"This {type(owner).__name__} holds no engine.")
    report = _merge([report for report, _ in results], notes)
    return report, [record for _, records in results for record in records]


def _things(managed: ManagedModel) -> list[Any]:
    """The model, which stands for every engine on it, unless one of those is someone else's."""
    if heap.without_garbage(lambda: set(registry.find(State.RUNNING, on=managed.model)) - set(managed.engines)):
        return sorted(registry.unreleased(managed.engines), key=anatomy.birth_order)
    return [managed.model]


def _options_for(managed: ManagedModel, options: Options) -> Options:
    if managed.role == "helper":
        return dataclasses.replace(options, master=False)
    if managed.role == "unlisted" and options.weights in ("discard", "rank0"):  # They may be someone else's weights.
        return dataclasses.replace(options, weights="sharded")
    if managed.on_host and options.weights == "auto":
        return dataclasses.replace(options, weights="cpu")
    return options


def _merge(reports: list[TeardownReport], notes: list[str]) -> TeardownReport:
    """One report, which describes the first teardown and has the sizes and times of all."""
    also = [
        f"Also released {'a model' if each.stage is None else f'a ZeRO-{each.stage} engine'}: "
        f"freed {format_bytes(each.freed_bytes)}, kept {format_bytes(each.weights_bytes)} ({each.weights})."
        for each in reports[1:]
    ]
    sums = {name: sum(getattr(each, name) for each in reports) for name in ("weights_bytes", "freed_bytes", "seconds")}
    return reports[0].model_copy(
        update={
            **sums,
            "after": reports[-1].after,
            "survivors": tuple(survivor for each in reports for survivor in each.survivors),
            "notes": (*dict.fromkeys(note for each in reports for note in each.notes), *also, *notes),
        }
    )
