"""The cache in which older releases keep, for the whole process, every ZeRO-3 coordinator and module that has run."""

import functools
from types import MethodType
from typing import Any

from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator

from .. import closures

Coordinator = PartitionedParameterCoordinator

_METHOD = "_PartitionedParameterCoordinator__params_to_release"


def _shared_cache() -> Any:
    method = vars(Coordinator).get(_METHOD)
    layers = [method, *(found for _, found in closures.cells(method))]
    return next((layer for layer in layers if hasattr(layer, "cache_clear")), None)


def clear_shared_cache() -> None:
    if (cache := _shared_cache()) is not None:
        cache.cache_clear()


def give_own_cache(coordinator: Any) -> None:
    if (cache := _shared_cache()) is not None:
        vars(coordinator)[_METHOD] = functools.cache(MethodType(cache.__wrapped__, coordinator))
