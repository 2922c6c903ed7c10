"""The attributes that DeepSpeed puts on modules, and their removal."""

from collections.abc import Callable, Collection, Iterator
from types import CellType

from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload, ZeROOrderedDict
from torch import nn

from ... import heap
from .. import closures, pytorch

_BACKWARD_FUNCTIONS = ("pre_bwd_fn", "post_bwd_fn")
_ZERO3 = (
    *_BACKWARD_FUNCTIONS,
    "_original_parameters",
    "ds_id",
    "ds_grads_remaining",
    "ds_recompute_parameters",
    "ds_inflight_param_registry",
    "ds_model_granularity",
    "applied_pre_backward_ref_cnt",
)
_EXTERNAL = ("_external_params", "ds_external_parameters", "all_parameters")
_LEAF = "_z3_leaf"
# Before 0.16 ZeRO-3 numbers the modules under this name.
_NUMBER = ("id",) if hasattr(DeepSpeedZeRoOffload, "_register_hooks_recursively") else ()

# What a user can set through DeepSpeed's own API, before there is an engine: by module, then by name.
UserSettings = dict[nn.Module, dict[str, object]]


def has_zero3_engine(module: nn.Module) -> bool:
    return isinstance(module._parameters, ZeROOrderedDict)


def owners_of(params: Collection[nn.Parameter]) -> list[nn.Module]:
    """Return the modules under ZeRO-3 that hold any of these parameters. Searches the heap."""
    wanted = set(map(id, params))
    tables = heap.instances(ZeROOrderedDict)
    return [table._parent_module for table in tables if not wanted.isdisjoint(map(id, table.values()))]


def user_settings(model: nn.Module) -> UserSettings:
    """Return the user's leaf marks, external parameters and attributes. Call it before an engine reuses the names."""
    settings: UserSettings = {}
    for module in model.modules():
        found = {name: vars(module)[name] for name in (*_ZERO3, *_EXTERNAL, *_NUMBER, _LEAF) if name in vars(module)}
        if found and not has_zero3_engine(module):
            settings[module] = {name: value.copy() if type(value) is dict else value for name, value in found.items()}
    return settings


def users_external_parameters(module: nn.Module) -> dict[str, object]:
    """Return the attributes that keep the external parameters which the next engine would not find by itself.

    Without `patch()`, nothing says who registered one. ZeRO-3 registers each that a forward pass returns, or reads
    from a child module, and does so again under the next engine.
    """
    state = vars(module)
    if not state.get("_external_params"):
        return {}
    held = {id(each) for value in state.values() for each in (value if type(value) in (list, tuple) else [value])}
    found_again = set(map(id, module.parameters())) - held
    kept = {
        key: param
        for key, param in state["_external_params"].items()
        if id(param) not in found_again and not vars(param).get("is_external_param")
    }
    return {name: state[name] for name in _EXTERNAL} | {"_external_params": kept} if kept else {}


def machinery_of(module: nn.Module) -> Collection[str]:
    """Return the attributes in which an engine keeps its own records on a module."""
    return (*_ZERO3, *_EXTERNAL, _LEAF, *_NUMBER) if has_zero3_engine(module) else ()


def refers_to(hook: object, parts: Collection[int]) -> bool:
    """Return whether the hook is DeepSpeed's, and calls one of the objects with these ids.

    It keeps no handle for those.
    """
    if not closures.is_deepspeeds(hook):
        return False
    referents = [getattr(hook, "__self__", None), *(found for _, found in closures.cells(hook))]
    return any(id(found) in parts for found in referents)


def is_engine_hook(hook: object, parts: Collection[int]) -> bool:
    """Return whether the hook calls one of these parts, or belongs to any engine that can no longer be found."""
    return closures.is_engine_hook(hook) or refers_to(hook, parts)


def _backward_cells(module: nn.Module) -> Iterator[tuple[CellType, object]]:
    """Yield the cells of the two autograd functions that ZeRO-3 defines for each module."""
    for function in filter(None, map(vars(module).get, _BACKWARD_FUNCTIONS)):
        for method in ("forward", "setup_context"):
            yield from closures.cells(getattr(function, method, None))


def offload_behind(module: nn.Module) -> DeepSpeedZeRoOffload | None:
    """Return the ZeRO-3 offload object that a module's backward functions call, or None."""
    return next((found for _, found in _backward_cells(module) if isinstance(found, DeepSpeedZeRoOffload)), None)


def hand_over(model: nn.Module, offload: DeepSpeedZeRoOffload, is_gone: Callable[[object], bool]) -> None:
    """Point the modules' backward functions at this offload object, where they call one that is gone.

    A second ZeRO-3 engine reuses the functions that it finds, so they go on calling the first engine.
    """
    for module in model.modules():
        for cell, found in list(_backward_cells(module)):
            if issubclass(type(found), DeepSpeedZeRoOffload) and found is not offload and is_gone(found):
                cell.cell_contents = offload


def strip(module: nn.Module, *, zero3: bool, leaf: bool, keep: dict[str, object]) -> None:
    """Remove what engines and `zero.Init` added, then put back the user's settings."""
    state = vars(module)
    # Classes die only in a collection, and these two would keep the module alive until then.
    for cell, found in list(_backward_cells(module)):
        if found is module:
            cell.cell_contents = None
    names = [*_ZERO3] if zero3 or has_zero3_engine(module) else []
    if leaf:
        names.append(_LEAF)
    if getattr(state.get("to_empty"), "__self__", None) is module:  # Left by `skip_init` inside `zero.Init`.
        names.append("to_empty")
    if has_zero3_engine(module):
        names += [*_EXTERNAL, *_NUMBER]
    for name in names:
        state.pop(name, None)
    state.update(keep)
    if has_zero3_engine(module):
        state["_parameters"] = pytorch.ParameterTable(module._parameters.items())
        pytorch.shrink_attributes(module)


def plain_attributes(state: dict[str, object]) -> dict[str, object]:
    """Return a module's attributes without an engine's hooks and records. It changes nothing."""
    stand_in = pytorch.with_own_hooks(state)
    if not any(map(closures.is_engine_hook, pytorch.hooks_on(stand_in))) and not has_zero3_engine(stand_in):
        return state
    pytorch.remove_module_hooks(stand_in, closures.is_engine_hook)
    strip(stand_in, zero3=False, leaf=False, keep={})
    return vars(stand_in)
