"""An optimizer that the user took off its engine by hand. Its hooks still run, and it still has the master weights."""

from collections.abc import Iterable
from typing import Any

from deepspeed.runtime.base_optimizer import DeepSpeedOptimizer
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload

from .. import heap
from .._compat import anatomy


def take_back(engine: Any, existing: Iterable[Any]) -> None:
    """Undo `engine.optimizer = None`, if that optimizer still exists. Only then it searches the heap."""
    state, model = vars(engine), anatomy.model_of(engine)
    had_one = anatomy.stage_of(engine) > 0 or anatomy.trains(engine)
    if model is None or state.get("optimizer") is not None or not had_one:
        return
    params = set(model.parameters())
    taken = {id(part) for other in existing for part in anatomy.parts_of(other).values()}
    found = [each for each in heap.instances(DeepSpeedOptimizer, DeepSpeedZeRoOffload) if id(each) not in taken]
    wrappers = [each for each in found if any(not params.isdisjoint(group) for group in anatomy.groups_in(vars(each)))]
    offloads = [each for each in found if vars(each).get("module") is model and each not in wrappers]
    if candidates := wrappers or offloads:
        state["optimizer"] = max(candidates, key=anatomy.birth_order)
