"""Keeps the process groups of earlier models from piling up, and from breaking the next engine."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch.distributed as dist
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.zero.partition_parameters import Init
from deepspeed.utils import groups as deepspeed_groups

from .._compat import group_caches, parallel
from ..distributed import DEFAULT_TIMEOUT, groups
from ..engine import registry
from ..engine.events import CONSTRUCTION, MethodCall, wrap
from ..engine.view import State


def apply(undo: ExitStack) -> None:
    CONSTRUCTION.observe(undo, _around_construction)
    for kind in (DeepSpeedConfig, Init):
        wrap(undo, kind, "__init__", _without_destroyed_groups)
    wrap(undo, deepspeed_groups, group_caches.MAKES_HPZ_GROUP, _make_hpz_group)


def _without_destroyed_groups(original: Callable[..., None], /, *args: object, **kwargs: object) -> None:
    group_caches.forget_destroyed()
    original(*args, **kwargs)


@contextmanager
def _around_construction(call: MethodCall) -> Iterator[None]:
    group_caches.forget_destroyed()
    yield
    groups.track(group_caches.made_for(list(call.model.modules()), [parallel.layout_of(call.engine.raw)["mpu"]]))
    # Every rank has just built this engine, which makes it a good moment for the groups of dropped models.
    groups.destroy_unused([each.raw for each in registry.find(State.RUNNING)], DEFAULT_TIMEOUT, cached_too=False)


def _make_hpz_group(original: Callable[[int], None], /, group_size: int) -> None:
    """Reuse or replace an existing hpZ group. DeepSpeed asserts that there is none yet."""
    if (existing := group_caches.hpz_group()) is not None:
        if existing.size() == min(group_size, dist.get_world_size()):
            return
        groups.track([("hpz", [existing])])
        group_caches.forget_hpz_group()
    original(group_size)
