"""An engine's lifecycle state, and the lookups that depend on it."""

import contextlib

import pytest

import deepspeed_clean
from deepspeed_clean.engine import registry
from deepspeed_clean.engine.events import CONSTRUCTION, TRAINING
from deepspeed_clean.engine.view import Engine, State
from deepspeed_clean.teardown import steps

from rig.faults import raising
from rig.setups import zero2_and_zero3
from rig.training import Setup


@pytest.mark.parametrize("patched", [False, True])
@zero2_and_zero3
def test_an_engine_passes_through_its_states(ranks, stage, patched):
    if patched:
        deepspeed_clean.patch()
    run, other = Setup(stage).trained(), Setup(2).start()
    engine, others = Engine(run.engine), [Engine(other.engine)]
    assert registry.find(State.RUNNING, on=run.model) == [engine]

    run.engine.destroy()
    assert (registry.find(State.STOPPED), registry.find(State.RUNNING)) == ([engine], others)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(deepspeed_clean.TeardownError):
        patch.setattr(steps, "stop_engines", raising(OSError))  # The copy that it would shut down stays.
        deepspeed_clean.release(run.engine)
    assert registry.find(on=run.model) == registry.find(State.RELEASING) == [engine]

    deepspeed_clean.release(run.model)
    assert engine.state is State.RELEASED
    assert (registry.find(), engine.model) == (others, run.model)


def test_observers_see_each_call_until_they_are_removed(ranks):
    seen = []

    @contextlib.contextmanager
    def note(call):
        seen.append((call.method.name, call.engine.state))
        yield

    with contextlib.ExitStack() as undo:
        CONSTRUCTION.observe(undo, note)
        first, second = Setup(2).start(), Setup(2).start()
        TRAINING.observe(undo, note, Engine(first.engine))
        first.train(1)
        second.train(1)
    Setup(2).trained()
    first.train(1)

    assert [each for each in seen if each[0] != "_backward_prologue"] == [
        *[("__init__", State.STARTING)] * 2,
        *[(name, State.RUNNING) for name in ("forward", "backward", "step")],
    ]
