"""Each fix of `patch()` has a name, by which it can be left out."""

import pytest
from torch import nn

import deepspeed_clean
from deepspeed_clean import OptionError, patch, unpatch
from deepspeed_clean.fixes import FIXES

from rig.training import Setup, assert_weights, weights

STOCK = nn.Module.state_dict


def test_a_skipped_fix_leaves_deepspeed_as_it_is_and_the_last_call_decides(ranks):
    engine = Setup(2).start().engine
    patch(skip=("full_destroy", "state_dicts"))
    assert nn.Module.state_dict is STOCK
    with pytest.raises(TypeError, match="full"):
        engine.destroy(full=True)

    patch(skip="state_dicts")
    assert nn.Module.state_dict is STOCK and engine.destroy(full=True).stage == 2

    patch()
    assert nn.Module.state_dict is not STOCK
    unpatch()
    assert nn.Module.state_dict is STOCK


def test_no_fix_needs_another_to_train_and_release(ranks):
    expected = Setup(3).start(checkpointed=True).train()
    for name in FIXES:
        for skip in ([name], FIXES.keys() - {name}):
            patch(skip=skip)
            run = Setup(3).start(checkpointed=True)
            assert run.train() == expected, name
            trained = weights(run.model)
            deepspeed_clean.release(run.engine)
            assert_weights(run.model, trained)


def test_a_scope_skips_what_the_user_has_skipped(ranks):
    patch(skip="state_dicts")
    with deepspeed_clean.scope():
        assert nn.Module.state_dict is STOCK
        unpatch()
        assert nn.Module.state_dict is not STOCK
    assert nn.Module.state_dict is STOCK


def test_an_unknown_name_changes_nothing(ranks):
    for wrong in ("pinned", ["state_dicts", "pinned"], [None], 3, None):
        with pytest.raises(OptionError, match=r"no fix called .* pinned_buffers"):
            patch(skip=wrong)
        assert nn.Module.state_dict is STOCK
