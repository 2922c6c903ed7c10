"""A bad option, or a result that cannot fit, is refused before anything changes."""

import resource
from datetime import timedelta

import psutil
import pytest
import torch.distributed as dist

import deepspeed_clean
from deepspeed_clean import DeepSpeedCleanWarning, DoesNotFitError, OptionError

from rig.measure import MIB
from rig.setups import over, two_ranks
from rig.training import Setup, assert_weights, weights

BAD_OPTIONS = [
    ({"full": True, "weights": "gpu"}, "'auto', 'device', 'cpu', 'rank0', 'sharded', 'discard', not 'gpu'"),
    ({"full": True, "weights": None}, "weights must be one of"),
    ({"full": True, "master": "yes"}, "master must be True or False"),
    ({"full": True, "master": True, "weights": "discard"}, "Pass only one"),
    *(({"full": True, "timeout": bad}, "timeout must be") for bad in (0, -1, "5", True, None, float("nan"), 1e999)),
    ({"full": True, "timeout": timedelta(0)}, "timeout must be"),
    ({"full": True, "weight": "cpu"}, "no option 'weight'"),
    ({"full": "cpu"}, "full must be True or False"),
    ({"weights": "cpu"}, "only together with full=True"),
]


@over(Setup(2), Setup(3))
def test_bad_options_change_nothing(ranks, setup):
    deepspeed_clean.patch()
    expected = setup.start().train(4)
    run = setup.trained(steps=2)
    for options, message in BAD_OPTIONS:
        with pytest.raises(OptionError, match=message):
            run.engine.destroy(**options)
    assert run.train(2) == expected[2:]
    assert run.engine.destroy(full=True, timeout=timedelta(minutes=1)).freed_bytes > 0


def test_only_engines_and_whole_models_can_be_released(ranks):
    run = Setup(3).trained()
    with pytest.raises(OptionError, match="not DeepSpeedZeroOptimizer_Stage3"):
        deepspeed_clean.release(run.optimizer)
    with pytest.raises(OptionError, match="part of a running engine's model"):
        deepspeed_clean.release(run.model.layers[0])
    assert run.train(1)


def limit_address_space(spare):
    limit = resource.RLIM_INFINITY if spare is None else psutil.Process().memory_info().vms + spare
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))


@two_ranks
def test_weights_that_do_not_fit_on_one_rank_are_refused_on_all(ranks):
    run = Setup(3, optimizer="none").trained(width=2048, depth=7)  # 64 MiB
    trained, loss = weights(run.model), run.loss.item()
    limit_address_space(40 * MIB if dist.get_rank() == 1 else None)
    with pytest.raises(DoesNotFitError, match=r"need 64\.\d MiB of host memory, and .* is available"):
        deepspeed_clean.release(run.engine, weights="cpu")
    limit_address_space(None)
    run.steps -= 1
    assert run.train(1) == [loss]

    limit_address_space(40 * MIB if dist.get_rank() == 1 else None)
    with pytest.warns(DeepSpeedCleanWarning, match=r"stay sharded.*release\(model"):
        assert deepspeed_clean.release(run.engine).weights == "sharded"
    deepspeed_clean.release(run.model, weights="rank0")
    limit_address_space(None)

    if dist.get_rank() == 0:
        assert_weights(run.model, trained)
