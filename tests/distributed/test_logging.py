"""At the DEBUG level, the last line that a rank has logged says where it is."""

import logging
import logging.handlers

import pytest
import torch.distributed as dist

import deepspeed_clean

from rig.ranks import from_all
from rig.setups import two_ranks
from rig.training import Setup


@two_ranks
def test_each_step_and_wait_is_logged_before_it_starts(ranks):
    run, rank = Setup(3).trained(), dist.get_rank()
    logger, handler = logging.getLogger("deepspeed_clean"), logging.handlers.BufferingHandler(10**6)
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)

    if rank == 1:
        with pytest.raises(deepspeed_clean.RankError):
            deepspeed_clean.release(run.engine, timeout=0.2)
        assert handler.buffer[-1].getMessage() == "rank 1: waiting up to 0.2 s for 2 ranks to agree: start"
    from_all()
    handler.flush()
    deepspeed_clean.release(run.engine)

    lines = iter(record.getMessage() for record in handler.buffer)
    for expected in ("step: check", "step: secure", "step: place the weights", "all-gather 1 of", "teardown ended"):
        assert any(line.startswith(f"rank {rank}: ") and expected in line for line in lines), expected
