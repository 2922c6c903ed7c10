"""What DeepSpeed changes for the whole process: `F.linear`, PyTorch's classes, and its own global buffers."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import BuiltinFunctionType

import torch
from deepspeed.moe import sharded_moe
from deepspeed.runtime.activation_checkpointing import checkpointing
from deepspeed.runtime.zero import partition_parameters
from deepspeed.runtime.zero.linear import zero3_linear_wrap
from deepspeed.runtime.zero.partition_parameters import Init, InsertPostInitMethodToModuleSubClasses
from deepspeed.utils import debug
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ... import heap
from .. import pytorch
from ..zero3 import partitions

_took_linear_back = False


def is_inside_zero_init() -> bool:
    return bool(partition_parameters.zero_init_context)


def slots_of(owner: object, name: str) -> list[str]:
    """Return the names under which a method can be found, the one that lasts first.

    An open `zero.Init` block keeps each module class's constructor under another name, and puts that back at exit.
    """
    if name != "__init__":
        return [name]
    return ["_old_init", name] if is_inside_zero_init() and "_old_init" in vars(owner) else [name, "_old_init"]


def is_linear_replaced() -> bool:
    return nn.functional.linear is zero3_linear_wrap


def has_shards_from(matches: Callable[[dict[str, object]], object]) -> bool:
    """Return whether parameters are still partitioned by a `zero.Init` object with such attributes.

    Searches the heap.
    """
    return any(matches(vars(init)) for init in heap.instances(Init))


def has_waiting_shards() -> bool:
    """Return whether some partitioned model may yet get an engine, which would not replace `F.linear` by itself."""
    return has_shards_from(lambda init: init.get("mem_efficient_linear"))


@contextmanager
def resuming_zero_init() -> Iterator[None]:
    """Resume an open `zero.Init` block if this block raises.

    `deepspeed.initialize` suspends an open `zero.Init` block, and resumes it only if it succeeds.
    """
    try:
        yield
    except BaseException:
        if (block := partition_parameters.top_level_context) is not None and not block.patched:
            block.patch_init_and_builtins()
        raise


def restore_linear() -> None:
    """Put `F.linear` back, unless someone else has replaced it since."""
    global _took_linear_back
    if not is_linear_replaced():
        return
    holder = InsertPostInitMethodToModuleSubClasses
    original = vars(holder).get("linear_bk")  # Before 0.16 the backup is on an object that may be gone.
    _took_linear_back = True
    nn.functional.linear = original or pytorch.builtin_linear()
    if original is not None:
        del holder.linear_bk


def replace_linear_again(params: Iterable[torch.Tensor]) -> None:
    """Give parameters that were partitioned before `restore_linear` the `F.linear` that they were made with."""
    if not _took_linear_back or is_linear_replaced():
        return
    first = next(filter(partitions.is_partitioned, params), None)
    if first is not None and partitions.initializer(first).mem_efficient_linear:
        InsertPostInitMethodToModuleSubClasses.linear_bk = nn.functional.linear
        nn.functional.linear = zero3_linear_wrap


def _delete(owner: object, *names: str) -> None:
    for name in names:
        if name in vars(owner):
            delattr(owner, name)


def clean_torch_classes() -> None:
    """Remove the backups that a closed `zero.Init` block leaves on classes."""
    if "_old_apply" not in vars(nn.Module):
        return
    for kind in heap.with_subclasses([nn.Module]):
        _delete(kind, "_old_init", "_old_apply_of_skip_init_hook")
    # The block "restores" two inherited methods by assignment, which leaves each class with a copy of its own.
    for owner, name in ((nn.Module, "__init_subclass__"), (torch.Tensor, "__new__")):
        if isinstance(vars(owner).get(name), BuiltinFunctionType):
            delattr(owner, name)
    _delete(torch.Tensor, "__old_new__")
    _delete(nn.Module, "_old_init_subclass", "_old_apply")


def free_gather_buffers() -> None:
    handle = partition_parameters.AllGatherCoalescedHandle
    if hasattr(handle, "free_buffer"):
        handle.free_buffer()


def free_training_buffers() -> None:
    """Free the buffers of activation checkpointing, and the samplers of MoE gates."""
    checkpointing.reset()
    for cache in (sharded_moe.uniform_map, sharded_moe.gumbel_map, sharded_moe.exp_selection_uniform_map):
        cache.clear()


def forget_debug_names() -> None:
    debug.debug_clear_module_and_param_names()


def weaken_debug_names() -> None:
    """Make DeepSpeed's tables of names weak.

    Older releases keep the last engine's modules and parameters in plain dictionaries.
    """
    for name in ("module_names", "param_names"):
        if type(getattr(debug, name)) is dict:
            setattr(debug, name, WeakIdKeyDictionary(getattr(debug, name)))
