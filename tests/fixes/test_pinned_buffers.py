"""With `patch()`, what DeepSpeed offloads for an engine's life lies in host buffers, and training is the same.

A CPU pins nothing. There the calls to the driver are left out, and the rest runs as on a GPU.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.op_builder import AsyncIOBuilder

import deepspeed_clean
from deepspeed_clean._compat import accelerator
from deepspeed_clean.memory import available, host_buffer

from rig import measure
from rig import ranks as runner
from rig.measure import MIB
from rig.setups import over
from rig.training import Setup, assert_weights, weights
from tests.teardown import test_nvme

SIZE = {"width": 1501, "depth": 2}
ACCUMULATING = {"gradient_accumulation_steps": 2}
OVERLAP = {"overlap_comm": True}


def patch():
    if not runner.HAS_GPU:
        host_buffer.can_pin, accelerator.register = lambda: True, lambda *_: True
        accelerator.when_idle, accelerator.unregister = lambda _, action: action(), lambda _: None
        accelerator.is_pinned = lambda tensor: host_buffer.owns(tensor.untyped_storage().data_ptr())
    deepspeed_clean.patch()


def train(setup, patched, size=SIZE):
    patch() if patched else None
    run = setup.trained(**size)
    pinned, allocate, host_buffer.allocate = measure.registered(), host_buffer.allocate, None  # No step registers any.
    losses = run.train(4)
    host_buffer.allocate = allocate
    deepspeed_clean.release(run.engine, weights="cpu")
    assert not measure.registered()
    return losses, [param.double().sum().item() for param in run.model.parameters()], pinned


@pytest.mark.parametrize(
    ("world", "setup"),
    [
        (1, Setup(1, offload="optimizer")),
        (2, Setup(2, offload="optimizer", optimizer="native", zero=OVERLAP, extra=ACCUMULATING)),
        (1, Setup(3, offload="both", optimizer="native", extra=ACCUMULATING)),
        (2, Setup(3, offload="both", zero_init=True, zero=OVERLAP)),
        (1, Setup(3, offload="param", zero_init=True, optimizer="none")),
    ],
    ids=str,
)
@pytest.mark.sample(1)
def test_training_is_the_same_and_teardown_returns_the_buffers(world, setup):
    stock, patched = (runner.run(train, setup, each, ranks=world) for each in (False, True))
    for (*expected, before), (*found, after) in zip(stock, patched, strict=True):
        assert found == expected
        assert before == 0 and after > 8 * MIB


@pytest.mark.gpu
def test_training_on_nvme_is_the_same(tmp_path):
    if not AsyncIOBuilder().is_compatible():
        pytest.skip("needs libaio and its headers")
    setup = test_nvme.on_nvme(tmp_path)
    (stock,), (patched,) = (runner.run(train, setup, each, test_nvme.ON_DISK) for each in (False, True))
    assert patched[:2] == stock[:2] and patched[2] > 5 * 4 * 1101**2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DEEPSPEED_CLEAN_PINNING", "0"),
        ("DS_PIN_MEMORY_BACKEND", "torch"),
        ("PYTORCH_CUDA_ALLOC_CONF", "pinned_use_cuda_host_register:True"),
    ],
)
def test_the_switch_and_a_users_own_backend(ranks, name, value):
    os.environ[name] = value
    assert train(Setup(2, offload="optimizer"), True)[2] == 0


def test_what_is_pinned_at_other_times_is_left_to_pytorch(ranks):
    patch()
    pinned = get_accelerator().pin_memory(torch.ones(4 * MIB))
    assert pinned.is_pinned() == runner.HAS_GPU and not measure.registered()


def test_an_engine_can_be_made_on_another_thread(ranks):
    patch()
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(Setup(2, offload="optimizer").start, **SIZE).result()
    assert run.train(1) and measure.registered()


def test_a_refused_registration_costs_only_speed(ranks):
    setup = Setup(3, offload="both")
    expected = train(setup, True)
    accelerator.register = lambda *_: False
    assert setup.trained(**SIZE).train(4) == expected[0] and not measure.registered()


@over(Setup(2, offload="optimizer"), Setup(3, offload="both"))
def test_without_the_memory_the_start_fails_clearly_and_the_weights_stay(ranks, setup):
    patch()
    model = setup.model(**SIZE).bfloat16()
    before, limits, fault_in = weights(model), available.host_limits, host_buffer._fault_in

    def short_of_memory(address, nbytes):
        available.host_limits = lambda: {"host memory": 12 * MIB}
        try:
            fault_in(address, nbytes)
        finally:
            available.host_limits = limits

    host_buffer._fault_in = short_of_memory
    with pytest.raises(deepspeed_clean.DoesNotFitError, match=r"of host memory .* and 12\.0 MiB is available"):
        setup.start(model)
    assert_weights(model, before)


def test_forked_data_loaders_leave_the_buffers_alone(ranks):
    setup = Setup(3, offload="both")
    expected = train(setup, True)[0]
    run = setup.trained(**SIZE)
    torch.multiprocessing.current_process()._config["daemon"] = False
    for _ in torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context="fork"):
        assert run.train(1) == [expected.pop(0)]
