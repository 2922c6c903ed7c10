"""Pageable host memory keeps its address through a sleep in a folder."""

import gc

import numpy as np
import psutil
import pytest
import torch

import deepspeed_clean
from deepspeed_clean import asleep, sleep

from rig import measure
from rig.leaks import LARGE
from rig.measure import MIB
from rig.ranks import HAS_GPU
from rig.setups import over
from rig.sleeping import files_in, spoil_free_memory
from rig.training import Setup

pytestmark = pytest.mark.skipif(HAS_GPU, reason="the weights must be in host memory")


def stored(model):
    return [getattr(param, "ds_tensor", param).detach() for param in model.parameters()]


def assert_same(views, tensors):
    spoil_free_memory()
    for view, tensor in zip(views, tensors, strict=True):
        assert view.ctypes.data == tensor.data_ptr() and np.array_equal(view, tensor.clone().numpy())


@over(Setup(0, "fp32"), Setup(2, "fp32"), Setup(3, "fp32"))
def test_views_from_before_and_during_a_sleep_stay_the_weights(ranks, setup, tmp_path):
    run = setup.trained(width=300)
    before, wanted = list(map(np.from_dlpack, stored(run.model))), [each.clone() for each in stored(run.model)]
    for _ in range(2):
        with asleep(run.engine, folder=tmp_path):
            assert files_in(tmp_path)
            during = [each.numpy() for each in stored(run.model)]
            during[1][...] += 1
            assert_same(before, stored(run.model))
            wanted[1] += 1
        assert not files_in(tmp_path)
        assert all(map(torch.equal, stored(run.model), wanted))
        assert_same(before, stored(run.model))
        assert_same(during, stored(run.model))
    run.train()
    assert_same(before, stored(run.model))


def test_the_pages_leave_memory_and_cycles_take_no_address_space(ranks, tmp_path):
    run, levels = Setup(2).trained(**LARGE | {"depth": 12}), []
    for _ in range(12):
        awake = measure.trimmed_rss()
        with asleep(run.engine, folder=tmp_path) as report:
            assert awake - measure.trimmed_rss() > 0.9 * report.moved_bytes > 20 * MIB
        levels.append(psutil.Process().memory_info().vms)
    assert levels[-1] - levels[3] < report.moved_bytes


@over(Setup(0, "fp32"), Setup(3))
def test_memory_that_is_freed_asleep_goes_back_to_the_allocator_without_its_file(ranks, setup, tmp_path):
    run = setup.trained(width=100)
    sleep(run.engine, folder=tmp_path)
    deepspeed_clean.release(run.engine, weights="discard")
    del run
    gc.collect()
    assert not files_in(tmp_path)
