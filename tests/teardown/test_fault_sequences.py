"""Random sequences of training, sleeps, roll-backs, clean-ups, faults and teardowns lose no weight and hang no rank.

A longer run: `FAULT_SEEDS=1000:1200 pytest -n auto tests/teardown/test_fault_sequences.py`.
"""

import contextlib
import functools
import os
import random
import tempfile
import time
import warnings

import pytest
import torch
import torch.distributed as dist

import deepspeed_clean
from deepspeed_clean import DeepSpeedCleanError, NoWeightsError

from rig import by_hand
from rig.faults import PACKAGE, at_event, in_small_messages, raising, within
from rig.moving import assert_equal, streamed
from rig.ranks import from_all
from rig.training import Setup, assert_weights, batch, device, masters, weights

SEEDS = range(*map(int, os.environ.get("FAULT_SEEDS", "0:6").split(":")))
ENGINES = 8
TIMEOUT = 1.5
SETUPS = [
    *(Setup(stage) for stage in (0, 1, 2, 3, 3)),
    Setup(2, offload="optimizer"),
    Setup(3, offload="both"),
    Setup(3, zero_init=True),
]
MODES = ["auto", "auto", "cpu", "device", "rank0", "sharded", "discard"]
FAULTS = {
    "Ctrl-C": raising(KeyboardInterrupt),
    "out of memory": raising(torch.OutOfMemoryError),
    "stall": lambda: time.sleep(TIMEOUT + 0.5),
}
# Most of a teardown is local work on each parameter, so the parts that involve other ranks are drawn by themselves.
PLACES = [PACKAGE, f"{PACKAGE}/distributed/", f"{PACKAGE}/shards/gather", f"{PACKAGE}/teardown/recover"]


class Story:
    """Every rank draws the same."""

    def __init__(self, seed):
        self.random, self.model, self.events = random.Random(seed), None, {}
        self.owed = []  # Faults that were aimed at a point which the teardown did not reach.
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()

    def draw(self, name, choices):
        chosen = self.random.choice(choices)
        print(f"{name}: {getattr(chosen, '__name__', chosen)}", flush=True)
        return chosen

    def some_ranks(self):
        return self.draw("on", [*([rank] for rank in range(self.ranks)), list(range(self.ranks))])

    def one_engine(self):
        is_sharded = self.model is not None and hasattr(self.model.gain, "ds_tensor")
        setup = self.draw("engine", [each for each in SETUPS if each.stage == 3 or not is_sharded])
        run = setup.start(self.model or setup.model(depth=1))
        self.model = run.model
        for _ in range(self.draw("steps", [0, 1, 2])):
            run.train(1)
        master = self.draw("master", [False, False, True]) and run.steps > 0 and setup.stage > 0
        expected = (masters if master else weights)(run.model)

        self.draw("detour", [self.nothing, self.roll_back, self.load_again, self.sleep])(run)
        self.draw("then", [self.nothing, self.fail_in_training, self.nothing])(run)
        if clean_up := self.draw("by hand", [None, None, None, self.random.choice(by_hand.ALL)]):
            if master and clean_up is not by_hand.drop_optimizer:  # The others may let the masters go.
                master, expected = False, {name: weight.bfloat16() for name, weight in expected.items()}
            if self.rank in self.some_ranks():
                clean_up(run)
        mode = self.draw("mode", MODES[:-1] if master else MODES)
        with self.draw("ranks", [contextlib.nullcontext] * 5 + [self.out_of_step])():
            for _ in range(self.draw("faulty calls", [1] if self.owed else [0, 1, 1, 2])):
                self.faulty_release(run, mode, master)
        self.finish(run, mode, master, expected)

    def nothing(self, run):
        pass

    def roll_back(self, run):
        self.point = deepspeed_clean.snapshot(run.model)  # It is still held during the teardown.
        run.train(1)
        self.with_and_without_fault(self.point.restore)

    def load_again(self, run):
        saved = dict(deepspeed_clean.iter_weights(run.model, master=run.setup.stage > 0))
        run.train(1)
        self.with_and_without_fault(functools.partial(deepspeed_clean.load_weights, run.model, saved))

    def sleep(self, run):
        """Some of the engine may still be asleep during the teardown."""
        folder = self.draw("folder", [None, tempfile.gettempdir()])
        keep, saved = self.draw("keep", [(), "weights"]), streamed(run.model)
        self.with_and_without_fault(functools.partial(deepspeed_clean.sleep, run.engine, keep, folder))
        assert_equal(streamed(run.model), saved)
        only = self.draw("wake", [None, "weights", ()])
        self.with_and_without_fault(functools.partial(deepspeed_clean.wake, run.engine, only), events=1500)

    def with_and_without_fault(self, call, events=4000):
        fault, failing = self.draw("fault", ["Ctrl-C", "out of memory"]), self.some_ranks()
        while events:
            number = self.draw("at", range(1, events + 1))
            with (
                within(2 * TIMEOUT),
                contextlib.suppress(KeyboardInterrupt, torch.OutOfMemoryError, DeepSpeedCleanError),
                at_event(number * (self.rank in failing), FAULTS[fault]) as seen,
            ):
                call(timeout=TIMEOUT)
            reached = max(from_all(len(seen) * (self.rank in failing)))
            assert reached
            events = 0 if reached >= number else reached  # If it has not fired, it gets an earlier point.
        call(timeout=60)

    def fail_in_training(self, run):
        deepspeed_clean.wake(run.engine)
        plant = raising(torch.OutOfMemoryError)
        hook = self.draw("failing in", [run.model.norm.register_forward_pre_hook, run.model.gain.register_hook])
        with hook(plant), pytest.raises(torch.OutOfMemoryError):
            run.engine.backward(run.engine(batch()))

    @contextlib.contextmanager
    def out_of_step(self):
        message, is_ahead = torch.ones(1, device=device()), self.rank == self.draw("ahead", range(self.ranks))
        dist.all_reduce(message)
        message.item()
        work = dist.all_reduce(message, async_op=True) if is_ahead else None
        yield
        (work or dist.all_reduce(message, async_op=True)).wait()

    def faulty_release(self, run, mode, master):
        fault = self.draw("fault", ["Ctrl-C", "out of memory"] * 3 + ["stall"] * (self.ranks > 1))
        drawn = fault, self.some_ranks(), self.draw("in", PLACES), self.random.random()
        fault, failing, place, share = self.owed.pop() if self.owed else drawn
        thing = run.engine if self.draw("release", ["engine", "model"]) == "engine" else run.model
        number = 1 + int(share * self.events.get((place, run.setup.stage == 3), 0))
        with (
            within(2 * TIMEOUT),
            contextlib.suppress(KeyboardInterrupt, torch.OutOfMemoryError, DeepSpeedCleanError),
            at_event(number * (self.rank in failing), FAULTS[fault], place) as seen,
        ):
            deepspeed_clean.release(thing, weights=mode, master=master, timeout=TIMEOUT)
        print(f"at {seen[number - 1 : number]}")
        if not any(from_all(self.rank in failing and len(seen) >= number)):
            self.owed.append((fault, failing, place, share * 0.8))
        if "destroyed" in repr(run.engine) and any(not param.numel() for param in self.model.parameters()):
            with pytest.raises(NoWeightsError):
                self.model.state_dict()

    def finish(self, run, mode, master, expected):
        with within(0):
            deepspeed_clean.release(run.model, weights=mode, master=master, timeout=60)
        assert "destroyed" in repr(run.engine)
        from_all()
        if mode == "sharded" and run.setup.stage == 3:
            found = weights(self.model)
            assert all(torch.equal(found[name], weight) for name, weight in expected.items())
        elif mode != "discard" and (mode != "rank0" or self.rank == 0):
            assert_weights(self.model, expected)
        if mode in ("discard", "rank0") or master:
            self.model = None

    def count_events(self):
        for place in PLACES:
            for stage in (2, 3):
                engine = Setup(stage).trained(steps=1, depth=1).engine
                with at_event(0, None, place) as seen:
                    deepspeed_clean.release(engine, master=stage == 2)
                self.events[place, stage == 3] = len(seen)
                assert seen, f"a teardown runs nothing in {place}"


@pytest.mark.parametrize(("ranks", "seed"), [(1 + seed % 3, seed) for seed in SEEDS])
@pytest.mark.sample(1)
def test_fault_sequences(ranks, seed):
    if seed % 4:
        deepspeed_clean.patch()
    warnings.simplefilter("ignore")
    in_small_messages()
    story = Story(seed)
    story.count_events()
    for number in range(4 * ENGINES):
        if number >= ENGINES and not story.owed:
            break
        story.one_engine()
        if not seed % 4 and hasattr(getattr(story.model, "gain", None), "ds_tensor"):
            story.model = None  # Without patch(), the next engine would have to be like the last.
    assert not story.owed, "these faults never fired"
