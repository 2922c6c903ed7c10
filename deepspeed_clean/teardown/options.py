"""The options of a teardown, and their validation."""

import math
from dataclasses import dataclass
from datetime import timedelta
from numbers import Real
from typing import Literal, get_args

from ..errors import OptionError

Weights = Literal["auto", "device", "cpu", "rank0", "sharded", "discard"]

DEFAULT_TIMEOUT = 600.0


@dataclass(frozen=True)
class Options:
    weights: Weights
    master: bool
    timeout: float


def validate(weights: Weights, master: bool, timeout: float | timedelta) -> Options:
    if not isinstance(weights, str) or weights not in get_args(Weights):
        raise OptionError(f"weights must be one of {', '.join(map(repr, get_args(Weights)))}, not {weights!r}.")
    if not isinstance(master, bool):
        raise OptionError(f"master must be True or False, not {master!r}.")
    if master and weights == "discard":
        raise OptionError("master=True keeps the master weights and weights='discard' keeps none. Pass only one.")
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < seconds < math.inf:
        raise OptionError(f"timeout must be a positive, finite number of seconds or a timedelta, not {timeout!r}.")
    return Options(weights, master, float(seconds))
