"""The registry of this process's engines, of which DeepSpeed keeps no list."""

import itertools
import sys
import traceback
from collections.abc import Iterable
from pathlib import PurePath
from types import FrameType

from torch import nn

from .. import heap
from .._compat import anatomy, group_caches, incomplete
from .view import ATTRIBUTE, Bookkeeping, Engine, State, engines_among, parameters_in

ENGINES = heap.Registry(*anatomy.ENGINE_CLASSES, older=group_caches.backend)
_LIBRARIES = {"deepspeed", "deepspeed_clean", *sys.stdlib_module_names} - {"__main__"}
_numbers = itertools.count(1)


def find(state: State | None = None, *, on: nn.Module | None = None) -> list[Engine]:
    """Return the engines that have a model and have not been released, or those in one state, or on one model."""
    return [each for each in among(ENGINES.all(), state) if on is None or each.model is on]


def among(things: Iterable[object], state: State | None = None) -> list[Engine]:
    """Do what `find` does, for a caller that has searched the heap already."""
    wanted = set(State) - {State.STARTING, State.RELEASED} if state is None else {state}
    return [each for each in engines_among(things) if not each.bookkeeping.is_copy and each.state in wanted]


def add(engine: Engine) -> None:
    """Note when and where an engine is made. Call it from the constructor."""
    callers = [(frame, line) for frame, line in traceback.walk_stack(sys._getframe()) if not _is_library(frame)]
    # The user's own line says more than a framework's.
    frame, line = next(itertools.chain((each for each in callers if not _is_installed(each[0])), callers), (None, 0))
    engine.bookkeeping.number = next(_numbers)
    engine.bookkeeping.made_at = None if frame is None else f"{frame.f_code.co_filename}:{line}"
    ENGINES.add(engine.raw)


def _is_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES


def _is_installed(frame: FrameType) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(PurePath(frame.f_code.co_filename).parts)


def unlisted_copy(engine: Engine) -> Engine:
    """Return a shallow copy without the optimizer, on which an engine can be shut down after it has been emptied."""
    copy = object.__new__(type(engine.raw))
    vars(copy).update(vars(engine.raw), optimizer=None)
    vars(copy)[ATTRIBUTE] = Bookkeeping(is_copy=True, observers=engine.bookkeeping.observers)
    anatomy.mark_destroyed(copy)
    return Engine(copy)


def take_back_optimizer(engine: Engine, existing: list[Engine]) -> None:
    """Undo `engine.optimizer = None`, if that optimizer still exists. Only then does it search the heap."""
    if vars(engine.raw).get("optimizer") is None and (engine.stage > 0 or engine.trains):
        own, found = set(engine.model.parameters()), incomplete.find_orphans(each.raw for each in existing)
        if candidates := [each for each in found if own.intersection(incomplete.parameters_of_orphan(each))]:
            vars(engine.raw)["optimizer"] = max(candidates, key=anatomy.birth_order)


def stand_ins(existing: list[Engine], within: nn.Module | None = None) -> list[Engine]:
    """Make engines for the optimizers that have outlived theirs, or for those of one model.

    Such an optimizer's hooks still run, and it still has the master weights. `find` gives a stand-in while it exists.
    """
    taken = {param for engine in existing for param in parameters_in(engine.model)}
    wanted = None if within is None else set(parameters_in(within))
    made = []
    for orphan in filter(incomplete.is_attached, incomplete.find_orphans(each.raw for each in existing)):
        params = set(incomplete.parameters_of_orphan(orphan))
        if params and params.isdisjoint(taken) and (wanted is None or params <= wanted):
            engine = Engine(
                incomplete.stand_in(orphan, incomplete.model_of_orphan(orphan) if within is None else within)
            )
            engine.bookkeeping.forced_state = State.ORPHANED
            ENGINES.add(engine.raw)
            made.append(engine)
    return made
