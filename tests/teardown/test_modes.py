"""The six `weights=` modes."""

import collections
import contextlib
import copy
import gc
import io

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

import deepspeed_clean
from deepspeed_clean import NoWeightsError
from deepspeed_clean._compat import accelerator
from deepspeed_clean.shards import gather
from deepspeed_clean.teardown import steps

from rig import measure, state
from rig.ranks import HAS_GPU
from rig.setups import STAGES, one_and_two_ranks, over, two_ranks
from rig.training import Net, Setup, assert_weights, batch, device, weights


def assert_refuses_every_use(model, match):
    uses = [
        lambda: model(batch()),
        lambda: model.layers[0](torch.ones(65)),
        model.state_dict,
        lambda: model.load_state_dict(Net().state_dict()),
        lambda: torch.save(model, io.BytesIO()),
        lambda: copy.deepcopy(model),
        lambda: Setup(2).start(model),
    ]
    for use in uses:
        with pytest.raises(NoWeightsError, match=match):
            use()


@one_and_two_ranks
@pytest.mark.parametrize("mode", ["auto", "device", "cpu"])
@over(Setup(0), Setup(2), Setup(3), Setup(3, offload="both", zero_init=True))
def test_whole_weights_go_where_asked(ranks, setup, mode):
    run = setup.trained()
    trained = weights(run.model)
    expected = mode if mode != "auto" else "cpu" if setup.stage == 3 else "device"

    report = deepspeed_clean.release(run.engine, weights=mode)

    assert (report.weights, report.stage, report.rank) == (expected, setup.stage, dist.get_rank())
    assert_weights(run.model, trained, on="cpu" if expected == "cpu" else device())
    assert not any(param.is_pinned() for param in run.model.parameters())


class Allocations(TorchFunctionMode):
    """Counts the bytes of the tensors that are made with an explicit device."""

    def __init__(self):
        self.by_device = collections.Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and "device" in (kwargs or {}):
            self.by_device[kwargs["device"]] += result.nbytes
        return result


@pytest.mark.skipif(HAS_GPU, reason="on a GPU the test above tells the two apart")
@one_and_two_ranks
@pytest.mark.parametrize(
    ("stage", "mode", "on_device"),
    [(2, "auto", True), (2, "cpu", False), (3, "auto", False), (3, "device", True), (3, "cpu", False)],
)
def test_the_device_is_told_from_the_host_without_a_gpu(ranks, stage, mode, on_device):
    """PyTorch takes a CPU with an index for a device of its own, though its tensors then say only "cpu"."""
    run = Setup(stage).trained()
    size, other = measure.size_of(weights(run.model).values()), torch.device("cpu", 7)
    accelerator.device = lambda: other
    steps.verify = lambda *args: None  # It would ask the tensors.

    with Allocations() as allocations:
        deepspeed_clean.release(run.engine, weights=mode)

    assert allocations.by_device[other] >= size if on_device else other not in allocations.by_device


@two_ranks
@over(Setup(1), Setup(3))
def test_rank0_keeps_the_weights_on_one_rank(ranks, setup):
    deepspeed_clean.patch()
    run = setup.trained()
    trained = weights(run.model)

    run.engine.destroy(full=True, weights="rank0")

    if dist.get_rank() == 0:
        assert_weights(run.model, trained, on="cpu")
    else:
        assert_refuses_every_use(run.model, "discarded")


@over(*STAGES)
def test_a_discarded_model_says_so(ranks, setup):
    deepspeed_clean.patch()
    run = setup.trained()

    run.engine.destroy(full=True, weights="discard")

    assert_refuses_every_use(run.model, "discarded")
    assert deepspeed_clean.release(run.model).weights == "discard"
    with pytest.raises(NoWeightsError, match="discarded"):
        deepspeed_clean.release(run.model, weights="cpu")


@one_and_two_ranks
@over(Setup(3), Setup(3, offload="both"), Setup(3, optimizer="none"))
def test_a_sharded_model_can_be_made_whole_later(ranks, setup):
    deepspeed_clean.patch()
    model = setup.model()
    before = state.of_model(model)
    run = setup.trained(model)
    trained = weights(model)

    run.engine.destroy(full=True, weights="sharded")
    assert_refuses_every_use(model, r"sharded.*release\(model\)")
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        assert torch.equal(model.state_dict()["norm.bias"].cpu(), trained["norm.bias"])
    deepspeed_clean.release(model)

    assert_weights(model, trained, on="cpu")
    state.assert_same(before, state.of_model(model))


@one_and_two_ranks
@pytest.mark.parametrize("patched", [True, False])
@over(Setup(3), Setup(3, offload="both"))
def test_a_new_zero3_engine_takes_a_sharded_model(ranks, setup, patched):
    if patched:
        deepspeed_clean.patch()
    results = []
    for mode in ("cpu", "sharded"):
        first = setup.trained()
        linear = torch.nn.functional.linear
        deepspeed_clean.release(first.engine, weights=mode)
        second = setup.start(first.model)
        assert torch.nn.functional.linear is linear
        results.append((second.train(3), first.model))
        deepspeed_clean.release(second.engine)

    (losses, whole), (sharded_losses, sharded) = results
    assert sharded_losses == losses
    assert_weights(sharded, weights(whole))


@one_and_two_ranks
@pytest.mark.parametrize(
    ("first", "second"),
    [(Setup(3, offload="both"), Setup(3)), (Setup(3), Setup(3, offload="both")), (Setup(3, "fp32"), Setup(3))],
    ids=str,
)
def test_the_new_engine_may_differ_in_offload_and_precision(ranks, first, second):
    deepspeed_clean.patch()
    losses = []
    for mode in ("cpu", "sharded"):
        run = first.trained()
        run.engine.destroy(full=True, weights=mode)
        run = second.start(run.model)
        losses.append(run.train(3))
        run.engine.destroy(full=True)
    assert losses[0] == losses[1]


@two_ranks
@pytest.mark.parametrize("mode", ["sharded", "discard"])
def test_some_modes_need_no_other_rank(ranks, mode):
    run = Setup(3).trained()
    for rank in range(ranks):
        if rank == dist.get_rank():
            assert deepspeed_clean.release(run.engine, weights=mode, timeout=1).weights == mode
        dist.barrier()


def test_below_stage_3_a_ranks_share_is_the_whole_model(ranks):
    run = Setup(2).trained()
    trained = weights(run.model)
    assert deepspeed_clean.release(run.engine, weights="sharded").weights == "device"
    assert_weights(run.model, trained)


@one_and_two_ranks
def test_a_zero_init_model_that_never_had_an_engine(ranks):
    process = state.of_process()
    model = Setup(3, zero_init=True).model()
    expected = weights(model)

    report = deepspeed_clean.release(model)

    assert report.stage is None
    assert_weights(model, expected)
    assert not any(vars(param) for param in model.parameters())
    state.assert_same(process, state.of_process())


@over(*STAGES)
def test_releasing_a_model_finds_its_engine(ranks, setup):
    run = setup.trained()
    trained = weights(run.model)

    assert deepspeed_clean.release(run.model).stage == setup.stage

    assert "destroyed" in repr(run.engine)
    assert_weights(run.model, trained)


def test_releasing_a_plain_model_leaves_it_alone(ranks):
    model = Net()
    model(batch(on="cpu")).backward()
    model.frozen.to(device())
    before, addresses = state.of_model(model), [param.data_ptr() for param in model.parameters()]
    deepspeed_clean.release(model)
    state.assert_same(before, state.of_model(model))
    assert addresses == [param.data_ptr() for param in model.parameters()]


@over(Setup(2), Setup(3))
def test_weights_that_only_the_engine_held_are_not_dropped(ranks, setup):
    run = setup.trained()
    engine, trained = run.engine, weights(run.model)
    del run

    deepspeed_clean.release(engine)
    gc.collect()

    assert_weights(engine.module, trained)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("master", [False, True])
@over(Setup(1), Setup(3))
def test_a_tensor_larger_than_one_message(ranks, setup, master):
    gather._LARGEST_MESSAGE = 1000
    run = setup.trained()
    trained = weights(run.model)

    deepspeed_clean.release(run.engine, master=master)

    assert_weights(run.model.to(setup.dtype), trained)


@two_ranks
def test_a_progress_bar_shows_on_rank_0_only_when_it_is_slow(ranks):
    def output():
        with contextlib.redirect_stderr(io.StringIO()) as captured:
            deepspeed_clean.release(run.engine)
        return captured.getvalue()

    gather.SECONDS_BEFORE_SHOWING = 3600
    run = Setup(3).trained()
    assert output() == ""

    gather.SECONDS_BEFORE_SHOWING = 0
    run = Setup(3).trained()
    assert ("Gathering weights: 100%" in output()) == (dist.get_rank() == 0)
