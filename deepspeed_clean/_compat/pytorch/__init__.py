"""PyTorch's private functions and attributes."""

import gc
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from types import FrameType, FunctionType
from typing import Any, TypeVar

import torch
from torch import nn

_MODULE_HOOKS = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
)
_GRADIENT_HOOKS = ("_post_accumulate_grad_hooks", "_backward_hooks")
_HOOK_FLAGS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")

T = TypeVar("T", bound=torch.Tensor)
ParameterTable = type(nn.Module()._parameters)  # An OrderedDict before PyTorch 2.5.


def children_of(module: nn.Module) -> list[nn.Module]:
    """Return a module's children. This and the next two are many times faster than the public generators."""
    return [child for child in module._modules.values() if child is not None]


def parameters_of(modules: Iterable[nn.Module]) -> list[nn.Parameter]:
    """Return the modules' own parameters, each once."""
    found = {id(p): p for module in modules for p in module._parameters.values() if p is not None}
    return list(found.values())  # A tensor's own hash is slow.


def modules_of(
    model: nn.Module, wrappers: tuple[type, ...] = (), unwrap: Callable[[Any], nn.Module | None] = lambda _: None
) -> list[nn.Module]:
    """Return what `model.modules()` gives, several times faster. `unwrap` gives what stands for a wrapper."""
    found: dict[nn.Module, None] = {}
    stack: list[nn.Module | None] = [model]
    while stack:
        if issubclass(type(module := stack.pop()), wrappers):
            stack.append(unwrap(module))
        elif module is not None and module not in found:
            found[module] = None
            if children := module._modules:
                stack += reversed(list(children.values()))
    return list(found)


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: param for name, param in module._parameters.items() if param is not None}


def own_buffers(module: nn.Module) -> dict[str, torch.Tensor | None]:
    """Return the module's own table of buffers, and not a copy."""
    return module._buffers


def buffers_of(modules: Iterable[nn.Module]) -> list[torch.Tensor]:
    return list(dict.fromkeys(b for module in modules for b in module._buffers.values() if b is not None))


def remove_module_hooks(module: nn.Module, unwanted: Callable[[object], bool]) -> None:
    """Remove hooks for which nobody kept a handle."""
    state = vars(module)
    for table in filter(state.get, _MODULE_HOOKS):
        for key, hook in list(state[table].items()):
            if unwanted(hook.hook if isinstance(hook, nn.modules.module._WrappedHook) else hook):
                for name in (*_HOOK_FLAGS, table):
                    state[name].pop(key, None)
    if not module._backward_hooks:
        module._is_full_backward_hook = None


def hook_load_state_dict(module: nn.Module, hook: Callable[..., object]) -> None:
    nn.Module._register_load_state_dict_pre_hook(module, hook, with_module=True)


def hooks_on(module: nn.Module) -> list[object]:
    return [hook for table in map(vars(module).get, _MODULE_HOOKS) if table for hook in table.values()]


def gradient_hooks(param: torch.Tensor) -> list[object]:
    return [hook for name in _GRADIENT_HOOKS for hook in (getattr(param, name) or {}).values()]


def remove_gradient_hooks(param: torch.Tensor, unwanted: Callable[[object], bool]) -> None:
    for name in _GRADIENT_HOOKS:
        if (table := getattr(param, name)) is not None:
            for key in [key for key, hook in table.items() if unwanted(hook)]:
                del table[key]
            if not table:  # A new parameter has no table.
                setattr(param, name, None)


def like(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return the values as a parameter if the tensor is one, or else with its attributes, such as `nn.Buffer`'s."""
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(values, tensor.requires_grad)
    vars(values).update(vars(tensor) | vars(values))
    return values


def replace_tensors(modules: Iterable[nn.Module], replacements: Mapping[torch.Tensor, torch.Tensor]) -> None:
    """Put other tensors in the modules' slots, and in the plain attributes that alias those."""
    for module in modules:
        tables: tuple[Any, ...] = (module._parameters, module._buffers, vars(module))
        for table in tables:
            for name, value in list(table.items()):
                if isinstance(value, torch.Tensor) and value in replacements:
                    table[name] = replacements[value]


def with_methods(module: nn.Module, **methods: Callable[..., object]) -> object:
    """Return a stand-in with the module's children and attributes, and with these methods in place of its own."""
    stand_in = object.__new__(type(module))
    vars(stand_in).update(vars(module), **methods)
    return stand_in


def with_contents(module: nn.Module, children: dict[str, nn.Module], buffers: dict[str, torch.Tensor]) -> object:
    """Return a stand-in with the module's attributes, and with these children and buffers in place of its own."""
    stand_in = object.__new__(type(module))
    vars(stand_in).update(vars(module), _modules=children, _buffers=buffers)
    return stand_in


def is_module_state(state: object) -> bool:
    return isinstance(state, dict) and "_parameters" in state and "_backward_hooks" in state


def with_own_hooks(state: Mapping[str, Any]) -> nn.Module:
    """Return a module with these attributes, from which hooks can be removed without touching the original's."""
    module = object.__new__(nn.Module)
    vars(module).update(state)
    vars(module).update({name: state[name].copy() for name in (*_MODULE_HOOKS, *_HOOK_FLAGS) if name in state})
    return module


def version_of(tensor: torch.Tensor) -> int:
    """Return how often the tensor has been changed in place, other than through its `data`."""
    return 0 if tensor.is_inference() else int(tensor._version)


def without_subclasses() -> AbstractContextManager[object]:
    """Return a block in which operations treat subclasses of `Tensor` as plain tensors."""
    return torch._C.DisableTorchFunctionSubclass()


def without_storage(kind: type[T], shape: torch.Size, dtype: torch.dtype, device: torch.device) -> T:
    return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)  # type: ignore[return-value,arg-type,unused-ignore]


def shrink_attributes(thing: torch.Tensor | nn.Module) -> None:
    """Give an object a dictionary of the size that it needs.

    A dictionary keeps its size when entries go, and ZeRO-3 adds a kilobyte to each parameter's and module's.
    """
    object.__setattr__(thing, "__dict__", dict(vars(thing).items()))


def clear_frame(frame: FrameType) -> None:
    """Free the variables of a call that has ended. Its traceback still prints.

    A module with hooks runs in a closure over its inputs, which a finished frame keeps even when cleared.
    """
    try:
        frame.clear()
    except RuntimeError:  # It is still running.
        return
    if frame.f_globals is vars(nn.modules.module) and frame.f_code.co_name == "inner":
        for function in gc.get_referents(frame):
            if isinstance(function, FunctionType) and function.__code__ is frame.f_code:
                for cell in function.__closure__ or ():
                    cell.cell_contents = None


def is_backward_running() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def is_registered(handle: torch.utils.hooks.RemovableHandle) -> bool:
    return handle.id in (handle.hooks_dict_ref() or ())


def storage_id(tensor: torch.Tensor) -> int:
    """Return a number that tells storages apart for as long as a strong or weak reference to them exists."""
    return int(tensor.untyped_storage()._cdata)


def is_sole_user_of_storage(tensor: torch.Tensor) -> bool:
    """Return whether no other tensor views this one's GPU memory. Older CPU builds of PyTorch cannot count."""
    # The second user is the Python storage object that storage_id() makes.
    return torch._C._storage_Use_Count(storage_id(tensor)) <= 2


def free_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def builtin_linear() -> Any:
    return torch._C._nn.linear


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Return whether a tensor has memory of its own, unlike the wrappers and fakes that compilers and DTensor make."""
    kind = type(tensor)
    is_subclass = kind is not torch.Tensor and kind is not nn.Parameter
    if is_subclass and (
        kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or nn.parameter.is_lazy(tensor)
    ):
        return False
    return tensor.layout is torch.strided and not torch._is_functional_tensor(tensor) and torch._C._has_storage(tensor)


def names_of_inner_tensors(wrapper: object) -> list[str]:
    """Return the attributes in which a subclass such as torchao's keeps its values; none if it does not say."""
    return list(wrapper.__tensor_flatten__()[0]) if hasattr(wrapper, "__tensor_flatten__") else []


def has_storage_of(tensor: torch.Tensor, nbytes: int) -> bool:
    """Return whether the tensor's storage has at least this size.

    Asking a tensor for its storage makes a Python object that stays, so small ones are not asked.
    """
    if type(tensor) is torch.Tensor and tensor.numel() * tensor.element_size() < nbytes and not tensor._is_view():
        return False
    return is_ordinary(tensor) and tensor.untyped_storage().nbytes() >= nbytes


def has_cuda_graph(module: nn.Module) -> bool:
    """Return whether a module has a CUDA graph as an attribute, or in a `forward` from `make_graphed_callables`."""
    state = vars(module)
    is_graphed = getattr(state.get("forward"), "__module__", None) == torch.cuda.graphs.__name__
    return is_graphed or any(issubclass(type(value), torch.cuda.CUDAGraph) for value in state.values())


def takes_step_hooks(optimizer: object) -> bool:
    """Return whether hooks can be registered on the optimizer.

    Some subclasses of `Optimizer` never call its constructor.
    """
    return "_optimizer_step_post_hooks" in getattr(optimizer, "__dict__", {})
