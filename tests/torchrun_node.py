"""The main teardown test, as a script for `torchrun`."""

import gc
import sys

import deepspeed
import test_memory

from support.training import Setup

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
deepspeed.init_distributed("gloo")
for stage in (2, 3):
    test_memory.test_only_the_weights_remain(2, Setup(stage))
    gc.enable()
    print(f"passed at stage {stage}")
