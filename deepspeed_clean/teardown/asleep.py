"""Tearing down an engine that is asleep. Only the weights that are wanted come back."""

from ..diagnose import owners
from ..memory import parked
from .options import Options
from .preflight import Plan
from .target import Target


def prepare(target: Target, options: Options) -> int:
    """Make the weights readable. Returns the bytes of them that are away from the device."""
    if not parked.slots():
        return 0
    engines = [facts.engine for facts in target.engines if target.has_whole_engine]
    owners.make_readable(
        target.model, engines, (*owners.WEIGHTS, "master_weights") if options.master else owners.WEIGHTS
    )
    return sum(
        each.storage.nbytes() for each in owners.storages_of([target.model], []) if parked.slot_of(each.storage)
    )


def wake_weights(target: Target, plan: Plan) -> None:
    """Those that have not been copied elsewhere."""
    if parked.slots() and not plan.is_stuck:
        parked.bring_home(each.storage for each in owners.storages_of([target.model], []))
