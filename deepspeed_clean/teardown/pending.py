"""The mark on a parameter that has left its engine and is not yet in its final place.

The mark lives on the parameter, with the master weights if they were asked for, so that after any failure the model
alone is enough to finish the job.
"""

import torch

from .._compat.spread import Spread

_MARK = "_deepspeed_clean_pending"


def mark(param: torch.Tensor, master: Spread | None = None) -> None:
    vars(param)[_MARK] = master


def is_marked(param: torch.Tensor) -> bool:
    return _MARK in vars(param)


def master_of(param: torch.Tensor) -> Spread | None:
    return vars(param).get(_MARK)


def clear(param: torch.Tensor) -> None:
    vars(param).pop(_MARK, None)
