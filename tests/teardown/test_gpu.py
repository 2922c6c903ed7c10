"""What only a GPU can show: reserved and pinned memory, the peak, and running out of device memory."""

import pytest
import torch

import deepspeed_clean

from rig import gpu
from rig.gpu import LARGE
from rig.measure import MIB
from rig.setups import over
from rig.training import Setup, assert_weights, batch, device, weights

pytestmark = pytest.mark.gpu

SETUPS = [
    Setup(0),
    Setup(0, "fp32"),
    Setup(0, "fp16", optimizer="native"),
    Setup(1, "fp16"),
    Setup(2),
    Setup(2, offload="optimizer", optimizer="native"),
    Setup(3, zero_init=True),
    Setup(3, offload="both", optimizer="native"),
    Setup(3, offload="both", pinned=False),
    Setup(3, optimizer="none"),
]


def assert_everything_is_returned(setup, mode, master=False):
    left = gpu.after(setup, lambda run: deepspeed_clean.release(run.engine, weights=mode, master=master))
    assert left.allocated <= left.device_weights + 2 * MIB, left
    assert left.reserved <= 1.1 * left.device_weights + 32 * MIB, left
    assert left.pinned <= 0, left
    assert left.rss <= left.host_weights + 50 * MIB, left
    largest = LARGE["width"] ** 2 * (4 if master else setup.dtype.itemsize)
    if mode == "device" and (
        setup.stage == 3 or master
    ):  # The result, the gather's buffers and one tensor in transit.
        assert left.peak <= left.device_weights + 3 * largest, left
    else:
        assert left.peak <= LARGE["width"] ** 2 * setup.dtype.itemsize, left


@pytest.mark.parametrize("mode", ["device", "cpu"])
@over(*SETUPS)
def test_device_and_host_memory_are_returned(ranks, setup, mode):
    assert_everything_is_returned(setup, mode)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("mode", "master"), [("sharded", False), ("discard", False), ("rank0", False), ("cpu", True), ("device", True)]
)
@over(Setup(3), Setup(3, offload="both"))
def test_the_other_modes_return_it_too(ranks, setup, mode, master):
    assert_everything_is_returned(setup, mode, master)


@over(Setup(0), Setup(2, offload="optimizer"))
def test_weights_survive_being_repacked(ranks, setup):
    run = setup.trained(**LARGE)
    trained = weights(run.model)
    deepspeed_clean.release(run.engine)
    assert_weights(run.model, trained, on=device())


def test_weights_that_do_not_fit_on_the_device_are_refused(ranks):
    run = Setup(3, offload="both").trained(**LARGE)
    trained = weights(run.model)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(400 * MIB / torch.cuda.mem_get_info()[1])

    with pytest.raises(deepspeed_clean.DoesNotFitError, match=r"need 52\d\.\d MiB of cuda:0 memory"):
        deepspeed_clean.release(run.engine, weights="device")

    with torch.no_grad():
        torch.cuda.set_per_process_memory_fraction(1.0)
        assert run.engine(batch()).isfinite()
    deepspeed_clean.release(run.engine)
    assert_weights(run.model, trained, on="cpu")


def test_a_captured_cuda_graph_keeps_its_cublas_workspace(ranks):
    matrix, stream, graph = torch.ones(256, 256, device=device()), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        matrix @ matrix
    with torch.cuda.graph(graph, stream=stream):
        product = matrix @ matrix
    with_workspace = torch.cuda.memory_allocated()

    deepspeed_clean.release(Setup(2).trained().engine, weights="discard")

    assert torch.cuda.memory_allocated() >= with_workspace
    graph.replay()
    assert (product == 256).all()
