"""`live_engines()`: the engines that still hold memory."""

import gc
from typing import Any

from .._compat import anatomy
from ..engines import lost_parts, origin, registry, tombstone
from ..ranks import hosts
from ..reports import EnginesReport, LiveEngine
from . import owners


def live_engines() -> EnginesReport:
    """List this process's engines that have not been released. It needs no other rank."""
    gc.collect()
    existing = registry.find()
    engines = sorted([*existing, *lost_parts.stand_ins(existing)], key=origin.order)
    return EnginesReport(rank=hosts.rank(), engines=tuple(map(_describe, engines)))


def _describe(engine: Any) -> LiveEngine:
    model, record = registry.model_of(engine), tombstone.record_of(engine)
    inventory = owners.inventory_of([] if model is None else [model], [] if tombstone.is_emptied(engine) else [engine])
    return LiveEngine.model_validate(
        {
            "kind": type(engine).__name__,
            "model": None if model is None else type(model).__name__,
            "stage": record.unfinished.stage if record else anatomy.stage_of(engine),
            "state": registry.state_of(engine).name.lower(),
            "nbytes": sum(entry.nbytes for entry in inventory.entries.values()),
            "made_at": origin.of(engine).line,
        }
    )
