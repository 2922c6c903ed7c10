"""The project's main teardown test, for the series alone."""

import gc
import sys
import time

import pytest

from rig import measure
from rig.training import Setup, assert_weights, weights

LARGE = {"width": 701, "depth": 4}


class TestSeriesAlone:
    world_size = 2

    @pytest.mark.parametrize("setup", [Setup(2), Setup(3), Setup(3, offload="both", zero_init=True)], ids=str)
    def test_only_the_weights_remain(self, setup):
        setup.trained(**LARGE).engine.destroy(full=True)
        start = measure.settled()
        gc.disable()
        run = setup.trained(**LARGE)
        trained = weights(run.model)

        run.engine.destroy(full=True)

        limit = start + 2 * measure.size_of(trained.values()) + 2 * measure.MIB
        deadline = time.monotonic() + 5
        while measure.uncached() > limit and time.monotonic() < deadline:
            time.sleep(0.01)  # A gloo thread lets go of a collective's tensors only after it has woken the caller.
        assert measure.uncached() <= limit
        assert_weights(run.model, trained)
        assert "deepspeed_clean" not in sys.modules
