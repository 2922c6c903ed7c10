"""`patch()` adds to DeepSpeed without changing what it does, and `unpatch()` takes it back."""

import functools
import subprocess
import sys

import deepspeed
import pytest
import torch

import deepspeed_clean

from rig import ranks as runner
from rig import state
from rig.setups import STAGES, over
from rig.training import Setup, assert_weights, weights


def train_and_destroy(setup, patched):
    if patched:
        deepspeed_clean.patch()
    run = setup.start(checkpointed=True)
    losses = run.train(4)
    result = run.engine.destroy()
    attributes = sorted(key for key in state.of_model(run.model) if not key[1].startswith("_deepspeed_clean"))
    return losses, [weight.float().tolist() for weight in weights(run.model).values()], result, attributes


@pytest.mark.parametrize("world", [1, 2])
@over(*STAGES, Setup(3, offload="both", zero_init=True))
def test_training_and_plain_destroy_are_the_same_with_it(setup, world):
    stock, patched = (runner.run(train_and_destroy, setup, each, ranks=world) for each in (False, True))
    assert patched == stock


def deepspeed_names():
    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "deepspeed"]
    classes = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    return {(id(owner), name): value for owner in (*modules, *classes) for name, value in vars(owner).items()}


def test_it_is_repeatable_and_unpatch_undoes_it(ranks):
    deepspeed_clean.unpatch()
    before = deepspeed_names()

    deepspeed_clean.patch()
    deepspeed_clean.patch()
    assert any(deepspeed_names()[key] is not value for key, value in before.items() if key[1] == "destroy")
    deepspeed_clean.unpatch()

    after = deepspeed_names()
    assert [key for key, value in before.items() if after[key] is not value] == []
    with pytest.raises(TypeError, match="full"):
        Setup(1).start().engine.destroy(full=True)


def test_unpatch_keeps_a_wrapper_that_someone_put_on_top(ranks):
    deepspeed_clean.patch()
    inner, calls = deepspeed.DeepSpeedEngine.destroy, []

    @functools.wraps(inner)
    def theirs(*args, **kwargs):
        calls.append(kwargs)
        return inner(*args, **kwargs)

    deepspeed.DeepSpeedEngine.destroy = theirs
    deepspeed_clean.unpatch()

    with pytest.raises(TypeError, match="full"):
        Setup(1).start().engine.destroy(full=True)
    assert calls[0] == {"full": True}


def test_an_engine_made_before_it_works_too(ranks):
    first, second = Setup(3).trained(), Setup(3).trained()
    trained, linear = weights(first.model), torch.nn.functional.linear
    deepspeed_clean.patch()

    first.engine.destroy(full=True)

    assert_weights(first.model, trained)
    assert torch.nn.functional.linear is linear
    assert second.train(1)


@pytest.mark.parametrize("patched", [True, False])
def test_linear_is_restored_with_the_last_engine_that_needs_it(ranks, patched):
    if patched:
        deepspeed_clean.patch()
    original, setup = torch.nn.functional.linear, Setup(3, zero_init=True)
    first, second, waiting = setup.trained(), setup.trained(), setup.model()
    replaced = torch.nn.functional.linear
    assert replaced is not original

    deepspeed_clean.release(first.engine)
    assert torch.nn.functional.linear is replaced
    deepspeed_clean.release(second.engine)
    third = setup.trained(waiting)
    assert torch.nn.functional.linear is replaced
    deepspeed_clean.release(third.engine)
    assert torch.nn.functional.linear is original


def test_patching_and_teardown_inside_zero_init(ranks):
    setup = Setup(3)
    with deepspeed.zero.Init(config_dict_or_path=setup.config()):
        deepspeed_clean.patch()
        run = setup.trained()
        trained = weights(run.model)
        run.engine.destroy(full=True, weights="cpu")
        assert hasattr(torch.nn.Linear(2, 2).weight, "ds_id")

    assert_weights(run.model, trained)
    assert not hasattr(torch.nn.Linear(2, 2).weight, "ds_id")
    run.engine = setup.trained(run.model).engine
    assert deepspeed_clean.release(run.model).stage == 3


def test_importing_the_package_loads_neither_torch_nor_deepspeed():
    code = "import sys, deepspeed_clean.cli; print(sorted({'torch', 'deepspeed'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_an_untested_release_warns_once_and_works(ranks):
    deepspeed.__version__ = "0.99.0"
    with pytest.warns(deepspeed_clean.DeepSpeedCleanWarning, match=r"not been tested with DeepSpeed 0\.99") as caught:
        for _ in range(2):
            deepspeed_clean.patch()
            deepspeed_clean.unpatch()
    deepspeed_clean.patch()
    assert len(caught) == 1
    assert Setup(3).trained().engine.destroy(full=True).weights == "cpu"


def test_a_release_without_what_is_needed_is_refused_and_left_unpatched(ranks):
    del deepspeed.DeepSpeedEngine.destroy
    constructor = deepspeed.DeepSpeedEngine.__init__
    with pytest.raises(deepspeed_clean.DeepSpeedCleanError, match=r"no DeepSpeedEngine\.destroy"):
        deepspeed_clean.patch()
    assert deepspeed.DeepSpeedEngine.__init__ is constructor


def test_a_warning_points_at_the_users_line(ranks):
    deepspeed_clean.patch()
    run = Setup(2).start()
    with pytest.warns(deepspeed_clean.DeepSpeedCleanWarning, match="already had") as caught:
        deepspeed.initialize(model=run.model, config=run.setup.config())
    assert [each.filename for each in caught if each.category is deepspeed_clean.DeepSpeedCleanWarning] == [__file__]
