"""Teardown while an exception is on its way. The other ranks may be elsewhere, and the exception must not be lost."""

import warnings
from typing import Any

from .._compat import anatomy, partitions
from ..errors import DeepSpeedCleanWarning
from ..ranks import hosts
from .options import Weights
from .runner import tear_down

# Only an open write block or an unfinished checkpoint makes these teardowns wait for other ranks at all.
_SECONDS = 5


def release_after_error(engine: Any, weights: Weights) -> None:
    """Release an engine without gathering. A failure becomes a warning."""
    sharded = any(map(partitions.is_partitioned, anatomy.parameters_of(engine)))
    if hosts.world_size() > 1 and weights != "discard" and (sharded or weights == "rank0"):
        weights = "sharded"
    try:
        tear_down(engine, weights=weights, timeout=_SECONDS)
    except Exception as error:  # noqa: BLE001 - it must not take the place of the first error
        _warn(f"An engine could not be released after an error: {error}")
    else:
        if sharded and weights == "sharded":
            _warn("After the error the weights stay sharded. deepspeed_clean.release(model) on every rank joins them.")


def _warn(message: str) -> None:
    warnings.warn(message, DeepSpeedCleanWarning, stacklevel=3)
