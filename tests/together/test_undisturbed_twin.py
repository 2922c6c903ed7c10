"""Calls that must leave no trace, at random points of a run. It equals its undisturbed twin, bit for bit.

`MIXED_SEEDS=10:90` runs more.
"""

import contextlib
import copy
import os
import random

import pytest
import torch

import deepspeed_clean
from deepspeed_clean import OptionError

from rig import training
from rig.failing_steps import failing, on_ranks, start, state_of, undisturbed
from rig.sleeping import folders
from tests.recovery.test_random_faults import KINDS

START, STOP = map(int, os.environ.get("MIXED_SEEDS", "0:2").split(":"))
STEPS = 6


class Disturber:
    def __init__(self, seed, make, folder, is_patched):
        self._choose, self._make, self._folder, self.run = random.Random(seed), make, folder, make()
        self._reads = [self.stream, self.save, self.report, *[self.read_state] * is_patched]
        self._between_steps = [self.nap, self.fail, self.roll_back, self.carry, self.checkpoint, self.load_its_own]

    def _some(self, calls, most):
        for call in self._choose.choices(calls, k=self._choose.randint(0, most)):
            print(call.__name__)
            call()

    def _flip(self):
        return self._choose.random() < 0.5

    def _new_folder(self):
        return self._folder / str(self._choose.random())

    def step(self):
        self._some([*self._reads, *self._between_steps * 2], 4)
        return self._step()

    def _step(self):
        engine, losses = self.run.engine, []
        with self._choose.choice([contextlib.nullcontext, deepspeed_clean.recoverable])(engine):
            for _ in range(engine.gradient_accumulation_steps()):
                losses.append(engine(training.batch(engine.micro_steps)))
                self._some([*self._reads, self.nap_unless_refused], 1)
                engine.backward(losses[-1])
                self._some([*self._reads, self.nap_unless_refused], 1)
                with torch.no_grad():
                    engine.step()
        return [loss.item() for loss in losses]

    def stream(self):
        dict(deepspeed_clean.iter_weights(self.run.engine, master=self._flip()))

    def save(self):
        deepspeed_clean.save_weights(self.run.engine, self._new_folder())

    def report(self):
        deepspeed_clean.memory_report(self.run.engine)

    def read_state(self):
        copy.deepcopy(self.run.model.state_dict())

    def nap(self):
        with deepspeed_clean.asleep(self.run.engine, folder=self._choose.choice(folders())):
            self._some([self.stream, self.save, self.report], 1)

    def nap_unless_refused(self):
        with contextlib.suppress(OptionError):
            self.nap()

    def fail(self):
        rank, engine, next_seed = self._choose.randrange(2), self.run.engine, self._choose.random()
        with failing(self.run, [rank]):
            self._some([*self._reads, self.nap], 1)
            loss = engine(training.batch(99))
            self._some([*self._reads, self.nap_unless_refused], 1)
            loss.register_hook(on_ranks(rank))
            engine.backward(loss)
        self._choose.seed(next_seed)  # The other rank may have been stopped before it had drawn.

    def roll_back(self):
        point = deepspeed_clean.snapshot(self.run.engine, portable=self._flip())
        self._some([self._step, self.nap, self.fail, self.load_zeros], 3)
        point.restore()

    def load_zeros(self):
        zeros = {name: values * 0 for name, values in deepspeed_clean.iter_weights(self.run.engine)}
        deepspeed_clean.load_weights(self.run.engine, zeros)

    def load_its_own(self):
        deepspeed_clean.save_weights(self.run.engine, folder := self._new_folder(), master=True)
        mean = self.run.model.mean.clone()  # Each rank has its own, and the files have rank 0's.
        self.load_zeros()
        deepspeed_clean.load_weights(self.run.engine, folder)
        self.run.model.mean.copy_(mean)

    def carry(self):
        point = deepspeed_clean.snapshot(self.run.engine, portable=True)
        deepspeed_clean.release(self.run.engine, weights="discard")
        self.run = self._make()
        point.restore(into=self.run.engine)

    def checkpoint(self):
        self.run.engine.save_checkpoint(self._new_folder())


@pytest.mark.parametrize("ranks", [2])
@pytest.mark.parametrize("seed", range(START, STOP))
def test_the_run_equals_its_twin(ranks, seed, tmp_path):
    kinds = [kind for kind in KINDS if "hpz" not in kind and "shared" not in kind]
    kind, is_patched = kinds[seed * 5 % len(kinds)], (seed + seed // len(kinds)) % 2 == 0
    print(f"{kind=} {is_patched=}")
    if is_patched:
        deepspeed_clean.patch()
    setup, options = KINDS[kind]

    def make():
        return start(setup, **options)

    expected = undisturbed(make, STEPS)
    disturber = Disturber(seed, make, tmp_path, is_patched)
    assert ([disturber.step() for _ in range(STEPS)], state_of(disturber.run)) == expected
