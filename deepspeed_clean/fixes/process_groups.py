"""Keeps the process groups of earlier models from piling up, and from breaking the next engine."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.zero.partition_parameters import Init
from deepspeed.utils import groups as deepspeed_groups

from .._compat import group_caches, parallel
from ..engines import CONSTRUCTION, Call, State, registry, wrap
from ..ranks import DEFAULT_TIMEOUT, groups


def apply(undo: ExitStack) -> None:
    CONSTRUCTION.observe(undo, _around_construction)
    for kind in (DeepSpeedConfig, Init):
        wrap(undo, kind, "__init__", _without_destroyed_groups)
    wrap(undo, deepspeed_groups, group_caches.MAKES_HPZ_GROUP, _make_hpz_group)


def _without_destroyed_groups(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    group_caches.forget_destroyed()
    original(*args, **kwargs)


@contextmanager
def _around_construction(call: Call) -> Iterator[None]:
    group_caches.forget_destroyed()
    yield
    groups.track(group_caches.made_for(list(call.model.modules()), [parallel.layout_of(call.engine)["mpu"]]))
    # Every rank has just built this engine, which makes it a good moment for the groups of dropped models.
    groups.destroy_unused(registry.find(State.RUNNING), DEFAULT_TIMEOUT, cached_too=False)


def _make_hpz_group(original: Callable[[int], None], /, group_size: int) -> None:
    """DeepSpeed asserts that there is none yet."""
    if (existing := group_caches.hpz_group()) is not None:
        if existing.size() == min(group_size, dist.get_world_size()):
            return
        groups.track([("hpz", [existing])])
        group_caches.forget_hpz_group()
    original(group_size)
