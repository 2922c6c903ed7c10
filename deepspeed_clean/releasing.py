"""`release()`: the teardown of an engine, of a model, or of all that a framework's object holds."""

import dataclasses
import gc
from datetime import timedelta
from typing import Any

from torch import nn

from . import teardown
from ._compat import census, engines
from .errors import OptionError
from .integrations import FRAMEWORKS, framework_of, process_state
from .integrations.framework import Framework, Holding
from .ranks.deadlines import DEFAULT_TIMEOUT
from .reports import TeardownReport, format_bytes
from .teardown import frames, runner
from .teardown.options import Options, Weights, validate
from .teardown.tombstone import Epitaph


def release(
    thing: Any,
    *,
    weights: Weights = "auto",
    master: bool = False,
    timeout: float | timedelta = DEFAULT_TIMEOUT,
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
        return teardown.release(thing, weights=weights, master=master, timeout=timeout)
    if (framework := framework_of(thing)) is None:
        accepted = ", ".join(each.description for each in FRAMEWORKS)
        given = f"the class {thing.__name__}" if isinstance(thing, type) else type(thing).__name__
        raise OptionError(f"Cannot release {given}. Pass one of: a DeepSpeed engine, a torch.nn.Module, {accepted}.")
    report, epitaphs = _release_owner(thing, framework, validate(weights, master, timeout))
    for epitaph in epitaphs:  # Only now, when this package no longer refers to the models.
        epitaph.let_go_of_model()
    return report


def _release_owner(owner: Any, framework: Framework, options: Options) -> tuple[TeardownReport, list[Epitaph]]:
    holdings = framework.holdings(owner)
    frames.clear_inside({id(owner)}, framework.packages)
    results = [
        runner.tear_down(thing, _options_for(holding, options)) for holding in holdings for thing in _things(holding)
    ]
    framework.forget(owner)
    plugins = framework.plugins(owner)
    notes = process_state.undo_if_unused(plugins) if plugins else []
    if not results:
        results = [runner.tear_down(nn.Module(), options)]
        notes.append(f"This {type(owner).__name__} holds no engine.")
    report = _merge([report for report, _ in results], notes)
    return report, [epitaph for _, epitaphs in results for epitaph in epitaphs]


def _things(holding: Holding) -> list[Any]:
    """The model, which stands for every engine on it, unless one of those is someone else's."""

    def is_shared() -> bool:
        running = [engine for engine in census.running() if engines.model_of(engine) is holding.model]
        return any(all(engine is not own for own in holding.engines) for engine in running)

    if is_shared():
        gc.collect()  # Ranks must agree, so an engine that only awaits collection cannot count.
        if is_shared():
            return sorted(filter(runner.is_unreleased, holding.engines), key=engines.birth_order)
    return [holding.model]


def _options_for(holding: Holding, options: Options) -> Options:
    if holding.role == "helper":
        return dataclasses.replace(options, master=False)
    if holding.role == "stray" and options.weights in ("discard", "rank0"):  # They may be someone else's weights.
        return dataclasses.replace(options, weights="sharded")
    if holding.on_host and options.weights == "auto":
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
