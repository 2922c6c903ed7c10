"""Parameters on which two engines have put their attributes. The newer engine's have replaced the older one's."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from . import anatomy


def _owns_mapping(engine: Any, param: torch.Tensor) -> bool:
    """A parameter's `_hp_mapping` refers to its optimizer's table of gradients, which tells whose it is."""
    wrapper = anatomy.wrapper_of(engine)
    table = wrapper.get("averaged_gradients", wrapper.get("fp32_groups_gradient_dict"))
    return table is not None and getattr(vars(param).get("_hp_mapping"), "gradient_dict", None) is table


@contextlib.contextmanager
def keeping_foreign_mappings(engine: Any) -> Iterator[None]:
    """Stock `destroy` clears each `_hp_mapping`, even a newer engine's, whose master weights then read as zeros."""
    params = [param for param in anatomy.trained_parameters(engine) if not _owns_mapping(engine, param)]
    mappings = [(param, vars(param)["_hp_mapping"]) for param in params if "_hp_mapping" in vars(param)]
    try:
        yield
    finally:
        for param, mapping in mappings:
            vars(param)["_hp_mapping"] = mapping


def relink(engine: Any, params: Iterable[torch.Tensor], gone: set[int]) -> None:
    """Give these parameters back to a running engine, now that the objects with the ids in `gone` are destroyed."""
    optimizer, wrapper = vars(engine).get("optimizer"), anatomy.wrapper_of(engine)
    own = set(map(id, anatomy.parameters_of(engine)))
    trained = set(map(id, anatomy.trained_parameters(engine)))
    params = [param for param in params if id(param) in own]
    for param in params:
        for name in ("_z3_optimizer", "_zero_optimizer"):
            if id(vars(param).get(name)) in gone:
                vars(param)[name] = optimizer if wrapper else None
    stale = [p for p in params if id(p) in trained and "_hp_mapping" in vars(p) and not _owns_mapping(engine, p)]
    if stale and "bit16_groups" in wrapper:
        for index, group in enumerate(wrapper["bit16_groups"]):
            current = [param.data for param in group]
            optimizer._update_model_bit16_weights(index)
            for position, (param, values) in enumerate(zip(group, current, strict=True)):
                param.data.copy_(values)
                if "param_idx_in_group" in vars(param):
                    param.param_idx_in_group = position
    if stale and hasattr(optimizer, "_link_all_hp_params"):
        optimizer._link_all_hp_params()
        optimizer._hp_optimizer_states_linked = False
