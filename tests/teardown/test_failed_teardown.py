"""A failure anywhere in teardown loses no weight, and another call completes it."""

import collections
import contextlib
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

import deepspeed_clean
from deepspeed_clean import DeepSpeedCleanError, TeardownError
from deepspeed_clean.shards import gather
from deepspeed_clean.shards import masters as master_weights
from deepspeed_clean.teardown import secure, steps

from rig import state
from rig.leaks import LARGE, left_beyond, warm_up
from rig.setups import over, two_ranks
from rig.training import Setup, assert_weights, masters, weights

PACKAGE = str(Path(deepspeed_clean.__file__).parent)
GENERATOR = 0x20


@contextlib.contextmanager
def failing_in(code, call, error, calls):
    """Raise on entering one of the package's functions for the given time. Counts the calls of each."""

    def trace(frame, event, argument):
        if frame.f_code.co_filename.startswith(PACKAGE) and not frame.f_code.co_flags & GENERATOR:
            calls[frame.f_code] += 1
            if frame.f_code is code and calls[code] == call:
                raise error("planted")

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


@pytest.mark.parametrize(
    ("setup", "master", "error"),
    [
        (Setup(2), True, MemoryError),
        (Setup(2, offload="optimizer"), False, KeyboardInterrupt),
        (Setup(3), True, KeyboardInterrupt),
        (Setup(3, offload="both"), False, MemoryError),
    ],
    ids=str,
)
@pytest.mark.sample(1)
def test_a_failure_in_each_function_in_turn(ranks, setup, master, error):
    deepspeed_clean.patch()
    process, calls = state.of_process(), collections.Counter()
    for _ in range(2):  # The second time, caches are filled.
        run = setup.trained(steps=1, depth=1)
        expected = (masters if master else weights)(run.model)
        calls.clear()
        with failing_in(None, 0, error, calls):
            run.engine.destroy(full=True, master=master)
    assert len(calls) > 100

    for index, (code, count) in enumerate(calls.items()):
        model = setup.model(depth=1)
        before = state.of_model(model)
        run = setup.trained(model, steps=1)
        with (
            contextlib.suppress(error, TeardownError),
            failing_in(code, (count + 1) // 2, error, collections.Counter()),
        ):
            run.engine.destroy(full=True, master=master)

        where = f"{code.co_filename}:{code.co_firstlineno}"
        deepspeed_clean.release(run.engine if index % 2 else model, master=master)

        assert_weights(model, expected)
        assert state.changes(before, state.of_model(model)) == [], where
        assert state.changes(process, state.of_process()) == [], where
        assert vars(run.optimizer) == {}, where


@contextlib.contextmanager
def broken(module, name, active=True):
    def fail(*args, **kwargs):
        raise OSError("planted")

    with pytest.MonkeyPatch.context() as patch:
        if active:
            patch.setattr(module, name, fail)
        yield


def test_a_failed_step_does_not_skip_the_others(ranks):
    setup = Setup(3)
    start = warm_up(setup)
    run = setup.trained(**LARGE)
    trained = weights(run.model)

    with (
        broken(steps, "stop_engines"),
        pytest.raises(TeardownError, match=r"stop the engine.*call it again") as caught,
    ):
        deepspeed_clean.release(run.engine)

    assert caught.value.report.failed_steps == ("stop the engine",)
    assert isinstance(caught.value.__cause__, OSError)
    assert left_beyond(start, trained.values(), trained.values()) <= 2
    assert_weights(run.model, trained)
    assert run.engine.destroy(full=True).failed_steps == ()


@two_ranks
@pytest.mark.parametrize("mode", ["cpu", "rank0"])
@over(Setup(2), Setup(3))
@pytest.mark.sample(1)
def test_a_failure_on_one_of_two_ranks(ranks, setup, mode):
    everywhere = [(secure, "_mark_transposed"), (master_weights, "take_edits"), (gather, "_bytes_of")]
    locally = [(steps, name) for name in ("remove_hooks", "clean_modules", "empty_engines", "restore_process")]
    for failing_rank, (module, name) in ((rank, place) for rank in (0, 1) for place in (*everywhere, *locally)):
        run = setup.trained()
        expected, fails = masters(run.model), dist.get_rank() == failing_rank
        hears = fails or (module, name) in everywhere

        with (
            broken(module, name, fails),
            pytest.raises(DeepSpeedCleanError, match="planted") if hears else contextlib.nullcontext(),
        ):
            deepspeed_clean.release(run.engine, weights=mode, master=True, timeout=60)
        deepspeed_clean.release(run.engine, weights=mode, master=True, timeout=60)

        if mode == "cpu" or dist.get_rank() == 0:
            assert_weights(run.model, expected)
