"""`memory_report()`: an engine's bytes, by role and by place."""

import contextlib
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from torch import nn

from .._compat import anatomy
from ..engines import registry
from ..errors import DestroyedError, OptionError
from ..memory import readings
from ..ranks import DEFAULT_TIMEOUT, RankAgreement, calls, hosts, seconds_in
from ..reports import PLACES, ROLES, MemoryReport, Readings
from . import owners

_MERGING = "memory_report(merge_ranks=True)"


def memory_report(
    engine: nn.Module | None = None, *, merge_ranks: bool = False, timeout: float | timedelta = DEFAULT_TIMEOUT
) -> MemoryReport:
    """Needs every rank only with `merge_ranks`. Counts the storages that an engine and its model hold.

    Args:
        engine: An engine, or a model with every engine on it. By default, all of this process's engines.
        merge_ranks: Sum over all ranks, and list each rank's total.
        timeout: How many seconds to wait for the other ranks.
    """
    with calls.collective(_MERGING) if merge_ranks else contextlib.nullcontext():
        return _report(engine, range(hosts.world_size()) if merge_ranks else (), seconds_in(timeout))


def _report(engine: nn.Module | None, ranks: Iterable[int], timeout: float) -> MemoryReport:
    models, chosen = _subjects(engine)
    places = {role: dict.fromkeys(PLACES, 0) for role in ROLES}
    for entry in owners.inventory_of(models, chosen).entries.values():
        places[entry.role][entry.place] += entry.nbytes
    agreement = RankAgreement(ranks, timeout, _MERGING)
    return MemoryReport(**agreement.agree("memory_report", [places, dict(readings.take()), len(chosen)], _sum))


def _sum(ranks: dict[int, Any]) -> dict[str, Any]:
    tables, processes, counts = zip(*ranks.values(), strict=True)
    merged = {role: {place: sum(table[role][place] for table in tables) for place in PLACES} for role in ROLES}
    return MemoryReport(
        engines=max(counts),
        roles={role: sum(merged[role].values()) for role in ROLES},
        places=merged,
        ranks={rank: sum(sum(row.values()) for row in table.values()) for rank, (table, _, _) in ranks.items()},
        process=Readings(**{name: sum(each[name] for each in processes) for name in Readings.model_fields}),
    ).model_dump()


def _subjects(thing: Any) -> tuple[list[nn.Module], list[Any]]:
    """The models and the engines to count. An engine after a plain `destroy()` still holds memory, so it counts."""
    whole = registry.with_models()
    if thing is None:
        return list(whole.values()), list(whole)
    if not isinstance(thing, nn.Module):
        raise OptionError(f"Expected a DeepSpeed engine, a torch.nn.Module or None, not {type(thing).__name__}.")
    if not anatomy.is_engine(thing):
        return [thing], [engine for engine, model in whole.items() if model is thing]
    if (model := anatomy.model_of(thing)) is not None:
        return [model], [thing]
    try:
        return [thing.module], []  # type: ignore[list-item]
    except DestroyedError:
        return [], []
