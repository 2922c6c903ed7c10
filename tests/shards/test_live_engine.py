"""`shards/` finds and gathers a running engine's values, and the engine trains on as if nothing had happened."""

import pytest
import torch
import torch.distributed as dist

from deepspeed_clean._compat import HOST
from deepspeed_clean.distributed import RankAgreement
from deepspeed_clean.shards import masters, pending
from deepspeed_clean.shards.gather import gather

from rig import training
from rig.setups import over
from rig.training import Setup


def gathered(run, master):
    params = dict(run.model.named_parameters())
    sources = pending.sources_of(params.values()) | (masters.of(run.engine) if master else {})
    wholes = gather(sources, params.values(), HOST, RankAgreement(range(dist.get_world_size()), 60, "the test"))
    return {name: wholes.get(param, param.data).cpu() for name, param in params.items()}


@pytest.mark.parametrize("ranks", [1, 3])
@over(Setup(1), Setup(2, offload="optimizer"), Setup(3), Setup(3, offload="both", zero_init=True))
def test_a_gather_between_steps_gives_deepspeeds_own_values_and_changes_nothing(ranks, setup):
    undisturbed, run, losses = setup.start().train(3), setup.start(), []
    for _ in range(3):
        losses += run.train(1)
        found, precise = gathered(run, master=False), gathered(run, master=True)
        torch.testing.assert_close(found, training.weights(run.model), rtol=0, atol=0)
        torch.testing.assert_close(precise, training.masters(run.model), rtol=0, atol=0, check_dtype=False)
    assert losses == undisturbed
