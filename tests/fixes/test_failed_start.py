"""A `deepspeed.initialize` that raises leaves no half-built engine."""

import contextlib
import sys
import warnings

import deepspeed
import pytest
import torch
import torch.distributed as dist

import deepspeed_clean

from rig import state
from rig.leaks import LARGE, left_beyond, warm_up
from rig.setups import STAGES, over, two_ranks
from rig.training import Net, Run, Setup, assert_weights, weights


def broken_scheduler(optimizer):
    raise ZeroDivisionError("planted")


def start_and_fail(setup, model, **arguments):
    config = {key: value for key, value in setup.config().items() if key != "scheduler"}
    deepspeed.initialize(model=model, config=config, lr_scheduler=broken_scheduler, **arguments)


@over(*STAGES, Setup(3, offload="both"))
def test_on_one_rank_the_model_is_whole_and_plain_again(ranks, setup):
    deepspeed_clean.patch()
    start = warm_up(setup)
    model = setup.model(**LARGE).to(setup.dtype)
    before, process, original = state.of_model(model), state.of_process(), weights(model)

    with pytest.raises(ZeroDivisionError, match="planted") as caught:
        start_and_fail(setup, model)

    assert left_beyond(start, original.values(), original.values()) <= 2, caught
    assert_weights(model, original, on="cpu")
    state.assert_same(before, state.of_model(model))
    state.assert_same(process, state.of_process())


def test_without_the_patch_it_is_left_in_shards(ranks):
    model = Net()
    with pytest.raises(ZeroDivisionError):
        start_and_fail(Setup(3), model)
    assert model.layers[0].weight.numel() == 0


@over(*(Setup(stage, optimizer="none") for stage in range(4)))
def test_the_users_optimizer_can_be_used_for_another_try(ranks, setup):
    deepspeed_clean.patch()
    results = []
    for fails in (False, True):
        model = setup.model()
        client = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], lr=0.01)
        if fails:
            with pytest.raises(ZeroDivisionError):
                start_and_fail(setup, model, optimizer=client)
        engine, *_ = deepspeed.initialize(model=model, optimizer=client, config=setup.config())
        results.append(Run(Setup(setup.stage), model, engine, None, None, client).train(3))
    assert results[0] == results[1]


@two_ranks
def test_on_several_ranks_no_collective_runs_and_release_finishes_the_job(ranks):
    deepspeed_clean.patch()
    model, issued = Setup(3).model().bfloat16(), []
    before, original = state.of_model(model), weights(model)

    def count_and_fail(optimizer):
        issued.append(dist.group.WORLD._get_sequence_number_for_group())
        broken_scheduler(optimizer)

    config = {key: value for key, value in Setup(3).config().items() if key != "scheduler"}
    with pytest.warns(deepspeed_clean.DeepSpeedCleanWarning, match="release"), pytest.raises(ZeroDivisionError):
        deepspeed.initialize(model=model, config=config, lr_scheduler=count_and_fail)
    assert issued == [dist.group.WORLD._get_sequence_number_for_group()]

    deepspeed_clean.release(model)

    assert_weights(model, original)
    state.assert_same(before, state.of_model(model))


@contextlib.contextmanager
def failing_at(moment, seen):
    """Raise at one line of the constructors of ZeRO's optimizers, or of the functions that move weights for them."""
    watched = ("__init__", "defragment", "_partition_param", "_update_model_bit16_weights")

    def trace(frame, event, argument):
        code = frame.f_code
        if code.co_name not in watched or "runtime/zero/" not in code.co_filename:
            return None
        if event == "line":
            seen.append((code.co_filename, frame.f_lineno))
            if len(seen) - 1 == moment:
                raise MemoryError("planted")
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)
        torch.set_grad_enabled(True)  # An error planted at the end of a `no_grad` block skips its exit.


@over(Setup(2), Setup(3))
def test_running_out_of_memory_anywhere_in_zeros_setup_loses_no_weight(ranks, setup):
    deepspeed_clean.patch()
    # With little memory to spare ZeRO-2 flattens on the host, and the parameters are empty for a while.
    deepspeed.get_accelerator().available_memory = lambda *_: 0
    deepspeed_clean.release(setup.start(depth=1).engine)
    with failing_at(None, lines := []):
        deepspeed_clean.release(setup.start(depth=1).engine)
    last_visits = sorted({line: moment for moment, line in enumerate(lines)}.values())
    assert len(last_visits) > 100

    for moment in last_visits[::3]:
        model = setup.model(depth=1).to(setup.dtype)
        original = weights(model)
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always", deepspeed_clean.DeepSpeedCleanWarning)
            with pytest.raises(MemoryError, match="planted"), failing_at(moment, []):
                setup.start(model)
        where = str(lines[moment])
        assert not any(each.category is deepspeed_clean.DeepSpeedCleanWarning for each in warned), where
        assert_weights(model, original)
        assert not any(vars(param) for param in model.parameters()), where


@pytest.mark.parametrize("fault", ["configuration", "scheduler"])
def test_an_open_zero_init_block_goes_on_partitioning(ranks, fault):
    deepspeed_clean.patch()
    with deepspeed.zero.Init(config_dict_or_path=Setup(3).config()):
        setup = Setup(3, extra={"train_batch_size": 7}) if fault == "configuration" else Setup(3)
        with pytest.raises((AssertionError, ZeroDivisionError)):
            start_and_fail(setup, Net())
        assert hasattr(torch.nn.Linear(2, 2).weight, "ds_id")
    assert not hasattr(torch.nn.Linear(2, 2).weight, "ds_id")


@pytest.mark.gpu
@over(Setup(2), Setup(3))
def test_a_real_out_of_memory_error(ranks, setup):
    deepspeed_clean.patch()
    start = warm_up(setup)
    model = setup.model(width=2048, depth=32).bfloat16()
    original = weights(model)
    torch.cuda.set_per_process_memory_fraction(2**29 / torch.cuda.mem_get_info()[1])

    with pytest.raises(torch.OutOfMemoryError) as caught:
        setup.start(model)

    assert left_beyond(start, original.values(), original.values()) <= 2, caught
    assert_weights(model, original, on="cpu")


@pytest.mark.parametrize("has_room", [True, False])
def test_an_interrupt_while_zero_3_flattens_its_shards_loses_no_weight(ranks, has_room):
    deepspeed_clean.patch()
    model, accelerator = Setup(3).model().bfloat16(), deepspeed.get_accelerator()
    original = weights(model)

    def empty_cache():
        caller = sys._getframe(1)
        if caller.f_code.co_name == "defragment" and not caller.f_locals["tensors"][0].numel():
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(accelerator, "empty_cache", empty_cache)
        patch.setattr(accelerator, "available_memory", lambda *_: 2**40 * has_room)
        Setup(3).start(model)
    assert_weights(model, original)
