"""`release()`: the teardown of an engine, of a model, of what a framework's object holds, or of every engine.

runner.py has the phases of one teardown: check, secure the weights, release.
"""

from collections.abc import Mapping
from datetime import timedelta
from enum import Enum

from torch import nn

from ..distributed import DEFAULT_TIMEOUT, groups
from ..engine import registry
from ..engine.model import Model
from ..engine.operation import operation
from ..errors import warn
from ..integrations import owners
from ..reports import TeardownReport, format_bytes
from ..resolve import resolve
from . import graphs, runner, selection
from .options import Options, Weights, validate

_NO_RANKS = (
    "ZeRO-3 weights stay sharded, because their process group has been destroyed. If the run has saved them, pass "
    "weights='discard'. Otherwise call init_process_group() again, and then deepspeed_clean.release(model)."
)


class _Default(Enum):
    EVERY_ENGINE = "every engine"


def release(
    thing: object = _Default.EVERY_ENGINE,
    *,
    weights: Weights | Mapping[nn.Module | None, Weights] = "auto",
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
    with operation(runner.CALL, timeout):
        options = validate("auto" if isinstance(weights, Mapping) else weights, master, timeout)
        report, advice = _release(thing, options, selection.named_in(weights if isinstance(weights, Mapping) else {}))
    for message in advice:
        warn(message)
    return report


def _release(thing: object, options: Options, named: dict[nn.Module, Weights]) -> tuple[TeardownReport, list[str]]:
    is_everything = thing is _Default.EVERY_ENGINE
    chosen = selection.everything(list(named), options) if is_everything else resolve(thing)
    models = [model for model in chosen.models if model.chosen != []]  # Else its only engines are someone else's.
    stranded = [model for model in models if is_everything and selection.has_lost_its_ranks(model.given)]
    teardowns = selection.assign(models, options, named, stranded)
    if is_everything:
        groups.prepare_to_rejoin(engine.raw for engine in registry.find())
    for owner in chosen.owners:
        graphs.clear_frames({id(owner.instance)}, owner.framework.packages)
    by_index = {index: runner.run(*teardowns[index]) for index in selection.in_safe_order(teardowns)}
    # With nothing to tear down, an empty model still undoes what DeepSpeed keeps for the process.
    results = [by_index[index] for index in sorted(by_index)] or [runner.run(Model(nn.Module()), options)]
    records = [record for _, found in results for record in found]
    modules = [model.given for model in models]
    notes, advice = owners.finish_release(chosen.owners, modules, records, are_all=is_everything)
    if not teardowns:
        notes.append(f"This {'process' if is_everything else type(thing).__name__} holds no engine.")
    if any(named.get(model.given, options.weights) == "auto" for model in stranded):
        advice.append(_NO_RANKS)
    return _merge([report for report, _ in results], [*notes, *advice]), advice


def _merge(reports: list[TeardownReport], notes: list[str]) -> TeardownReport:
    """Return one report, which describes the first teardown and has the sizes and times of all."""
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
