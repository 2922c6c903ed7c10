"""NVMe offload, for real: libaio on a temporary folder."""

import gc
import math

import deepspeed
import pytest
import torch
from deepspeed.ops.op_builder import AsyncIOBuilder

import deepspeed_clean

from rig import state
from rig.leaks import left_beyond, warm_up
from rig.setups import one_and_two_ranks
from rig.training import Setup, assert_weights, masters, weights
from tests.shards.test_live_engine import gathered

ON_DISK = {"width": 1101, "depth": 2}  # Shards of under 1 MiB are not swapped.


@pytest.fixture(autouse=True, scope="module")
def _libaio():
    if not AsyncIOBuilder().is_compatible():
        pytest.skip("needs libaio and its headers")


def on_nvme(folder, **options):
    nvme = {"device": "nvme", "nvme_path": str(folder)}
    zero = {
        "offload_optimizer": nvme | {"buffer_count": 5},
        "offload_param": nvme | {"buffer_size": 1_300_000, "buffer_count": 8, "max_in_cpu": 0},
        "sub_group_size": 1_000_000,
        "stage3_max_reuse_distance": 0,
        "stage3_prefetch_bucket_size": 0,
    }
    return Setup(3, zero=zero, **options)


def files(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


@one_and_two_ranks
@pytest.mark.parametrize("master", [False, True])
@pytest.mark.sample(1)
def test_weights_come_off_the_disk_and_only_this_engines_files_go(ranks, tmp_path, master):
    folder = tmp_path / str(deepspeed.comm.get_rank())
    setup = on_nvme(folder)
    start = warm_up(setup)
    model = setup.model(**ON_DISK)
    before = state.of_model(model)
    run = setup.trained(model)
    assert model.layers[0].weight.ds_tensor.final_location == "nvme"
    expected = (masters if master else weights)(model)
    foreign = {path.with_name("999999_param.tensor.swp") for path in files(folder)}
    assert len(foreign) == 2
    for path in foreign:
        path.touch()

    report = deepspeed_clean.release(run.engine, master=master)

    left = left_beyond(start, expected.values(), expected.values())
    assert left <= 2, report
    assert_weights(model, expected)
    state.assert_same(before, state.of_model(model))
    assert files(folder) == foreign
    assert Setup(2).trained().loss.isfinite()


@pytest.mark.parametrize("successor", [None, "nvme", "memory"])
@pytest.mark.sample(1)
def test_shards_stay_on_disk_until_they_are_needed(ranks, tmp_path, successor):
    deepspeed_clean.patch()
    run = on_nvme(tmp_path).trained(**ON_DISK)
    trained = weights(run.model)

    run.engine.destroy(full=True, weights="sharded")
    assert {path.name.partition("_")[2] for path in files(tmp_path)} == {"param.tensor.swp"}
    if successor:
        run = (on_nvme(tmp_path) if successor == "nvme" else Setup(3)).start(run.model)
        assert all(value.equal(trained[name]) for name, value in weights(run.model).items())
        run.train()
        trained = weights(run.model)
    deepspeed_clean.release(run.model)

    assert_weights(run.model, trained)
    assert files(tmp_path) == set()


def test_a_second_engine_on_the_same_path_spares_the_first(ranks, tmp_path):
    deepspeed_clean.patch()
    expected = on_nvme(tmp_path / "alone").trained(**ON_DISK).train()
    first, second = (on_nvme(tmp_path / "shared").trained(**ON_DISK) for _ in range(2))

    second.engine.destroy(full=True)

    assert first.train() == expected
    first.engine.destroy(full=True)
    assert files(tmp_path / "shared") == set()


@one_and_two_ranks
def test_an_edit_in_an_open_block(ranks, tmp_path):
    run = on_nvme(tmp_path).trained(**ON_DISK)
    expected = weights(run.model)
    with deepspeed.zero.GatheredParameters(run.model.layers[0].weight, modifier_rank=0):
        run.model.layers[0].weight.data.fill_(2)
        deepspeed_clean.release(run.engine)
    expected["layers.0.weight"].fill_(2)
    assert_weights(run.model, expected)


def test_a_dropped_engine_gives_its_locked_buffers_back(ranks, tmp_path):
    deepspeed_clean.patch()
    setup = on_nvme(tmp_path)
    start = warm_up(setup)
    setup.trained(**ON_DISK)
    gc.collect()
    assert left_beyond(start) <= 2


@one_and_two_ranks
def test_a_running_engines_weights_can_be_gathered_from_the_disk(ranks, tmp_path):
    run = on_nvme(tmp_path / str(deepspeed.comm.get_rank())).trained(**ON_DISK)
    assert run.model.layers[0].weight.ds_tensor.final_location == "nvme"
    for master in (False, True):
        found = gathered(run, master)
        torch.testing.assert_close(
            found, (masters if master else weights)(run.model), rtol=0, atol=0, check_dtype=False
        )
        assert all(map(math.isfinite, run.train(1)))
