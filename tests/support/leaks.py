"""The common ground of the leak tests."""

import deepspeed_clean

from . import measure

LARGE = {"width": 701, "depth": 4}  # 4.8 MiB in 16 bits, so that one forgotten copy is over the limit.


def warm_up(setup):
    """Load what loads on first use, and return the memory in use after that."""
    deepspeed_clean.release(setup.trained(**LARGE).engine)
    return measure.settled()


def left_beyond(start, *weights):
    """MiB in use since the start, apart from these collections of tensors."""
    return (measure.live() - start - sum(map(measure.size_of, weights))) / measure.MIB
