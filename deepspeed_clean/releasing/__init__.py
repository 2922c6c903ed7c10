"""`release()`: the teardown of an engine, of a model, of what a framework's object holds, or of every engine."""

import warnings
from collections.abc import Mapping
from datetime import timedelta
from enum import Enum
from typing import Any

from torch import nn

from ..engines import registry
from ..errors import DeepSpeedCleanWarning
from ..integrations import owners
from ..ranks import DEFAULT_TIMEOUT, calls, rejoining
from ..reports import TeardownReport, format_bytes
from ..teardown import frames, runner
from ..teardown.options import Options, Weights, validate
from . import modes, selection

_NO_RANKS = (
    "ZeRO-3 weights stay sharded, because their process group has been destroyed. If the run has saved them, pass "
    "weights='discard'. Otherwise call init_process_group() again, and then deepspeed_clean.release(model)."
)


class _Default(Enum):
    EVERY_ENGINE = "every engine"


def release(
    thing: Any = _Default.EVERY_ENGINE,
    *,
    weights: Weights | Mapping[Any, Weights] = "auto",
    master: bool = False,
    timeout: float | timedelta = DEFAULT_TIMEOUT,
) -> TeardownReport:
    """Needs every rank whenever weights are gathered. Tears down every engine of the thing, or of this process.

    Args:
        thing: A DeepSpeed engine, a model, a transformers or TRL Trainer, an Accelerator, a Lightning Trainer or
            Fabric, or a list of these.
        weights: Where the weights go: "auto", "device", "cpu", "rank0", "sharded" or "discard". A mapping from models
            or engines to modes leaves the others at "auto".
        master: Hand back the optimizer's fp32 master weights in place of the 16-bit ones.
        timeout: How many seconds to wait for the other ranks at any one point.
    """
    with calls.collective("release()"):
        options = validate("auto" if isinstance(weights, Mapping) else weights, master, timeout)
        report, advice = _release(thing, options, weights if isinstance(weights, Mapping) else {})
    for message in advice:
        warnings.warn(message, DeepSpeedCleanWarning, stacklevel=2)
    return report


def _release(thing: Any, options: Options, mapping: Mapping[Any, Any]) -> tuple[TeardownReport, list[str]]:
    named, is_everything = modes.named_in(mapping), thing is _Default.EVERY_ENGINE
    chosen = selection.everything(list(named), options) if is_everything else selection.of(thing)
    teardowns = modes.assign(chosen.subjects, options, named)
    if is_everything:
        rejoining.prepare(registry.with_models())
    for owner in chosen.owners:
        frames.clear_inside({id(owner.instance)}, owner.framework.packages)
    by_index = {index: runner.run(*teardowns[index]) for index in modes.in_safe_order(teardowns)}
    # With nothing to tear down, an empty model still undoes what DeepSpeed keeps for the process.
    results = [by_index[index] for index in sorted(by_index)] or [runner.run(nn.Module(), options)]
    records = [record for _, found in results for record in found]
    models = [subject.model for subject in chosen.subjects]
    notes, advice = owners.finish_release(chosen.owners, models, records, are_all=is_everything)
    if not teardowns:
        notes.append(f"{chosen.description} holds no engine.")
    on_auto = (each for each in chosen.subjects if named.get(each.thing, options.weights) == "auto")
    if any(each.auto == "sharded" for each in on_auto):
        advice.append(_NO_RANKS)
    return _merge([report for report, _ in results], [*notes, *advice]), advice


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
