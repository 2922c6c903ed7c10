"""A user's tests, some of which leak. test_pytest_marker.py runs them."""

import deepspeed
import pytest
import torch

from rig.training import Net, Setup, assert_weights, weights

KEPT = {}
marked = pytest.mark.deepspeed_clean


@pytest.fixture(scope="module")
def lasting_run():
    return Setup(2).start(width=701)


@pytest.fixture(scope="module")
def lasting_model():
    return Net(width=701)


@pytest.fixture
def run():
    KEPT["from a fixture"] = made = Setup(3).start(width=701)
    return made


def test_unmarked_changes_nothing():
    KEPT["unmarked"] = Setup(2).trained().engine, torch.ones(2**20)
    assert "deepspeed_clean" not in deepspeed.DeepSpeedEngine.destroy.__code__.co_filename


@marked
def test_clean():
    assert Setup(3).trained(width=701).steps == 2


@marked
def test_a_kept_engine_is_released(lasting_model):
    KEPT["run"] = Setup(3).trained(lasting_model)
    KEPT["sum"] = sum(weight.float().sum() for weight in weights(lasting_model).values())


@marked
def test_a_fixtures_engine_is_released(run):
    assert run.train()


@marked
def test_a_wider_fixtures_engine_is_left_running(lasting_run):
    assert lasting_run.train()


@marked
def test_leaks_a_tensor():
    KEPT["tensor"] = torch.ones(1024, 1024)[:2]


@marked
def test_leaks_optimizer_state():
    KEPT["state"] = list(Setup(2, optimizer="client").trained(width=701).client.state.values())


@marked(limit_mib=5)
def test_stays_within_its_own_limit():
    KEPT["allowed"] = torch.ones(1024, 1024)


@marked
def test_fails_by_itself():
    KEPT["failed"] = Setup(3).trained()
    raise KeyError("its own error")


@marked(limit=5)
def test_misspells_an_option():
    raise AssertionError("it must not run")


def test_afterwards(lasting_run, lasting_model):
    assert all("destroyed" in repr(KEPT[name].engine) for name in ("run", "from a fixture", "failed"))
    assert sum(param.detach().cpu().float().sum() for param in lasting_model.parameters()) == KEPT["sum"]
    assert_weights(lasting_model, weights(lasting_model))
    assert lasting_run.train()
    assert KEPT["unmarked"][0].global_steps == 2
