"""The main teardown test, and a teardown in an exit handler, as a script for `torchrun`."""

import atexit
import gc
import os
import sys

import deepspeed
import torch

import deepspeed_clean

from rig.ranks import BACKEND, share_the_gpu
from rig.training import Setup, assert_weights, weights
from tests.teardown import test_plain_model

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
if torch.cuda.device_count() == 1:
    share_the_gpu(int(os.environ["RANK"]))
deepspeed.init_distributed(BACKEND)
for stage in (2, 3):
    test_plain_model.test_only_the_weights_remain_in_a_plain_model(2, Setup(stage))
    gc.enable()
    print(f"passed at stage {stage}")

run = Setup(3).trained(width=1024)  # Large enough for its pages to be prepared on other threads.
trained = weights(run.model)


@atexit.register
def finish():
    deepspeed_clean.release(run.engine, timeout=60)
    assert_weights(run.model, trained)
    print("passed at exit")
