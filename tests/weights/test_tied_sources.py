"""A source may have a tied weight under each of its names, and in different dtypes."""

import pytest
import torch

from deepspeed_clean import OptionError, load_weights

from rig import training
from rig.setups import over
from rig.training import Setup


@over(Setup(2), Setup(3))
def test_the_two_are_compared_in_the_precision_of_the_master_weights(ranks, setup):
    run, source = setup.trained(), setup.model(seed=1).bfloat16().state_dict()
    wide = source["embed.weight"].float()
    load_weights(run.engine, source | {"head.weight": wide})
    assert torch.equal(training.masters(run.model)["embed.weight"], wide)
    with pytest.raises(OptionError, match="one tied weight"):
        load_weights(run.engine, source | {"head.weight": wide * (1 + 2**-20)})
