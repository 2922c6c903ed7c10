"""PyTorch's private functions and attributes."""

import contextlib
import gc
from collections.abc import Callable, Iterable
from types import FrameType, FunctionType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

_MODULE_HOOKS = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
)
_HOOK_FLAGS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")


def children_of(module: nn.Module) -> list[nn.Module]:
    """This and the next two are many times faster than the public generators."""
    return [child for child in module._modules.values() if child is not None]


def parameters_of(modules: Iterable[nn.Module]) -> list[nn.Parameter]:
    """The modules' own, each once."""
    return list(dict.fromkeys(p for module in modules for p in module._parameters.values() if p is not None))


def buffers_of(modules: Iterable[nn.Module]) -> list[torch.Tensor]:
    return list(dict.fromkeys(b for module in modules for b in module._buffers.values() if b is not None))


def remove_module_hooks(module: nn.Module, unwanted: Callable[[Any], bool]) -> None:
    """Remove hooks for which nobody kept a handle."""
    state = vars(module)
    for table in filter(state.get, _MODULE_HOOKS):
        for key, hook in list(state[table].items()):
            if unwanted(hook.hook if isinstance(hook, nn.modules.module._WrappedHook) else hook):
                for name in (*_HOOK_FLAGS, table):
                    state[name].pop(key, None)
    if not module._backward_hooks:
        module._is_full_backward_hook = None


def forget_empty_gradient_hooks(param: torch.Tensor) -> None:
    """Removing the last hook leaves an empty table where a new parameter has none."""
    for table in ("_post_accumulate_grad_hooks", "_backward_hooks"):
        if getattr(param, table) is not None and not getattr(param, table):
            setattr(param, table, None)


def shrink_attributes(thing: torch.Tensor | nn.Module) -> None:
    """A dictionary keeps its size when entries go, and ZeRO-3 adds a kilobyte to each parameter's and module's."""
    object.__setattr__(thing, "__dict__", dict(vars(thing).items()))


def forget_call_arguments(frame: FrameType) -> None:
    """A module with hooks runs in a closure over its inputs, which a finished frame keeps even when cleared."""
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
    """Tells storages apart for as long as a strong or weak reference to them exists."""
    return int(tensor.untyped_storage()._cdata)


def is_sole_user_of_storage(tensor: torch.Tensor) -> bool:
    # The second user is the Python storage object that storage_id() makes.
    return torch._C._storage_Use_Count(storage_id(tensor)) <= 2


def shared_store(prefix: str) -> Any:
    """A corner of the key-value store through which the ranks found each other."""
    return dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())  # type: ignore[attr-defined]


def is_live_subgroup(group: Any) -> bool:
    return group is not dist.group.WORLD and group in dist.distributed_c10d._world.pg_map


def is_gloo(group: dist.ProcessGroup | None) -> bool:
    with contextlib.suppress(ValueError):  # The group has been destroyed.
        return dist.get_backend(group) == "gloo"
    return False


def collectives_issued(group: dist.ProcessGroup) -> int | None:
    """How many collectives this rank has started on the group, where the backend counts them."""
    if dist.get_backend(group) not in ("gloo", "nccl"):
        return None
    return int(group._get_sequence_number_for_group())  # type: ignore[attr-defined]


def start_all_gather(output: torch.Tensor, part: torch.Tensor, group: dist.ProcessGroup) -> Any:
    # PyTorch 2.13 renamed the function.
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return gather(output, part, group=group, async_op=True)


def free_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def empty_pinned_cache() -> None:
    empty = getattr(torch.accelerator, "empty_host_cache", None) or torch._C._host_emptyCache  # type: ignore[attr-defined,unused-ignore]
    empty()


def builtin_linear() -> Any:
    return torch._C._nn.linear


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether a tensor has memory of its own, unlike the wrappers and fakes that compilers and DTensor make."""
    kind = type(tensor)
    is_subclass = kind is not torch.Tensor and kind is not nn.Parameter
    if is_subclass and (
        kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or nn.parameter.is_lazy(tensor)
    ):
        return False
    return tensor.layout is torch.strided and not torch._is_functional_tensor(tensor) and torch._C._has_storage(tensor)


def has_storage_of(tensor: torch.Tensor, nbytes: int) -> bool:
    """At least. Asking a tensor for its storage makes a Python object that stays, so small ones are not asked."""
    if type(tensor) is torch.Tensor and tensor.numel() * tensor.element_size() < nbytes and not tensor._is_view():
        return False
    return is_ordinary(tensor) and tensor.untyped_storage().nbytes() >= nbytes
