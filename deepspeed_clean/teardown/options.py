"""The options of a teardown, and their validation."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Literal, get_args

from ..distributed import DEFAULT_TIMEOUT, seconds_in
from ..errors import OptionError

Weights = Literal["auto", "device", "cpu", "rank0", "sharded", "discard"]


@dataclass(frozen=True)
class Options:
    weights: Weights
    master: bool
    timeout: float


def validate(weights: Weights = "auto", master: bool = False, timeout: float | timedelta = DEFAULT_TIMEOUT) -> Options:
    if not isinstance(weights, str) or weights not in get_args(Weights):
        raise OptionError(f"weights must be one of {', '.join(map(repr, get_args(Weights)))}, not {weights!r}.")
    if not isinstance(master, bool):
        raise OptionError(f"master must be True or False, not {master!r}.")
    if master and weights == "discard":
        raise OptionError("master=True keeps the master weights and weights='discard' keeps none. Pass only one.")
    return Options(weights, master, seconds_in(timeout))
