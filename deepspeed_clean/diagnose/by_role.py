"""`memory_report()` and `live_engines()`: the bytes that engines hold."""

import gc
from datetime import timedelta

from ..distributed import DEFAULT_TIMEOUT, hosts
from ..distributed.protocol import Message
from ..engine import registry
from ..engine.inventory import Inventory
from ..engine.operation import operation
from ..engine.view import Engine, State, oldest_first
from ..memory import readings
from ..reports import PLACES, ROLES, EnginesReport, LiveEngine, MemoryReport, Readings
from ..resolve import resolve


def memory_report(
    engine: object = None, *, merge_ranks: bool = False, timeout: float | timedelta = DEFAULT_TIMEOUT
) -> MemoryReport:
    """Needs every rank only with `merge_ranks`. Counts the storages that an engine and its model hold.

    Args:
        engine: Whatever `release` takes, or a layer. By default, all of this process's engines.
        merge_ranks: Sum over all ranks, and list each rank's total.
        timeout: How many seconds to wait for the other ranks.
    """
    with operation("memory_report()", timeout, is_local=not merge_ranks) as call:
        models = [] if engine is None else resolve(engine).models
        # An engine after a plain `destroy()` still holds memory, so it counts.
        engines = registry.find() if engine is None else [*dict.fromkeys(e for model in models for e in model.engines)]
        places = {role: dict.fromkeys(PLACES, 0) for role in ROLES}
        for entry in Inventory([model.given for model in models], engines).entries.values():
            places[entry.role][entry.place] += entry.nbytes
        agreement = call.include(hosts.all_ranks() if merge_ranks else ())
        return MemoryReport(**agreement.agree("sum", [places, dict(readings.take()), len(engines)], _sum))


def _sum(ranks: dict[int, Message]) -> Message:
    tables, processes, counts = zip(*ranks.values(), strict=True)
    merged = {role: {place: sum(table[role][place] for table in tables) for place in PLACES} for role in ROLES}
    return MemoryReport(
        engines=max(counts),
        roles={role: sum(merged[role].values()) for role in ROLES},
        places=merged,
        ranks={rank: sum(sum(row.values()) for row in table.values()) for rank, (table, _, _) in ranks.items()},
        process=Readings(**{name: sum(each[name] for each in processes) for name in Readings.model_fields}),
    ).model_dump()


def live_engines() -> EnginesReport:
    """List this process's engines that have not been released. It needs no other rank."""
    gc.collect()
    existing = registry.find()
    engines = oldest_first([*existing, *registry.stand_ins(existing), *registry.find(State.STARTING)])
    return EnginesReport(rank=hosts.rank(), engines=tuple(map(_describe, engines)))


def _describe(engine: Engine) -> LiveEngine:
    return LiveEngine.model_validate(
        {
            "kind": type(engine.raw).__name__,
            "model": type(engine.model).__name__ if engine.has_model else None,
            "stage": engine.stage,
            "state": engine.state.name.lower(),
            "nbytes": sum(entry.nbytes for entry in Inventory(engines=[engine]).entries.values()),
            "made_at": engine.made_at,
        }
    )
