"""Random sequences of all the calls, on an engine and on a plain PyTorch twin. `MIXED_SEEDS=10:90` runs more."""

import contextlib
import copy
import os
import random

import deepspeed
import pytest
import torch

import deepspeed_clean
from deepspeed_clean import StepFailedError, recoverable

from rig import training
from rig.failing_steps import on_ranks
from rig.ranks import from_all
from rig.sleeping import folders
from rig.training import Net, Setup, weights
from tests.fixes.test_live_model import draw, optimizer_of

KINDS = [(3, ""), (2, ""), (3, "both"), (0, ""), (1, ""), (2, "optimizer")]
START, STOP = map(int, os.environ.get("MIXED_SEEDS", "0:3").split(":"))


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, check_device=False)


class Pair:
    """Each public method does the same to the engine and to its twin."""

    def __init__(self, seed, folder):
        torch.manual_seed(seed)
        self._choose, self._folder, self._twin = random.Random(seed), folder, Net().to(training.device())
        self._model, self._optimizer = copy.deepcopy(self._twin), optimizer_of(self._twin)
        self._start(*KINDS[seed % len(KINDS)])

    def _start(self, stage, offload):
        print(f"{stage=} {offload=}")
        extra = {"zero_allow_untested_optimizer": True, "gradient_accumulation_steps": self._choose.choice([1, 2])}
        config = Setup(stage, "fp32", offload, optimizer="none", extra=extra).config()
        self._engine = deepspeed.initialize(model=self._model, optimizer=optimizer_of(self._model), config=config)[0]
        self._ways_back = []

    def run(self, calls, count):
        for call in self._choose.choices(calls, k=count):
            print(call.__name__)
            call()

    def edit(self):
        action = draw(self._choose, self._twin)
        with torch.no_grad():
            expected, found = action(self._twin), action(self._model)
        if type(expected) is dict:
            assert_close(found, expected)

    def load(self):
        state = {name: values * 0.9 for name, values in self._twin.state_dict().items()}
        self._twin.load_state_dict(state)
        deepspeed_clean.load_weights(self._engine, state)

    def stream(self):
        found = dict(deepspeed_clean.iter_weights(self._engine, master=self._choose.random() < 0.5))
        assert_close(found, {name: self._twin.state_dict()[name] for name in found})

    def compare(self):
        assert_close(weights(self._model), weights(self._twin))

    def evaluate(self):
        tokens = torch.randint(training.VOCABULARY, (4,)).to(training.device())
        self._engine.eval()
        with torch.no_grad():
            assert_close(self._engine(tokens), self._twin(tokens))
        self._engine.train()

    def train(self):
        count = self._engine.gradient_accumulation_steps()
        with self._choose.choice([contextlib.nullcontext, recoverable])(self._engine):
            for tokens in torch.randint(training.VOCABULARY, (count, 4)).to(training.device()):
                loss = self._engine(tokens)
                self.run([self.stream, self.nap], self._choose.random() < 0.2)
                self._engine.backward(loss)
                self.run([self.stream, self.nap], self._choose.random() < 0.2)
                training.step(self._engine)
                ((expected := self._twin(tokens)) / count).backward()
                assert_close(loss, expected)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def nap(self, *more):
        with deepspeed_clean.asleep(self._engine, folder=self._choose.choice(folders())):
            self.run([self.stream, *more], self._choose.randrange(2))

    def load_asleep(self):
        self.nap(self.load)

    def fail(self):
        fault, place = on_ranks(self._choose.randrange(2)), self._choose.randrange(3)
        with pytest.raises(StepFailedError, match="planted"), recoverable(self._engine):
            self.run([self.edit, self.edit, self.edit, self.stream, self.nap], self._choose.randrange(3))
            from_all()
            if place == 0:
                fault()
            loss = self._engine(training.batch())
            fault() if place == 1 else loss.register_hook(fault)
            self._engine.backward(loss)

    def fail_without_a_block(self):
        loss = self._engine(training.batch())
        loss.register_hook(on_ranks(0, 1))
        with pytest.raises(RuntimeError, match="planted"):
            self._engine.backward(loss)
        self._engine.zero_grad()

    def _note(self, way_back, has_momenta):
        state, momenta = copy.deepcopy((self._twin.state_dict(), self._optimizer.state_dict()))

        def go_back():
            way_back()
            self._twin.load_state_dict(state)
            if has_momenta:
                self._optimizer.load_state_dict(copy.deepcopy(momenta))
            for ours, its in zip(self._model.parameters(), self._twin.parameters(), strict=True):
                its.requires_grad_(ours.requires_grad)

        self._ways_back.append(go_back)

    def snapshot(self):
        self._note(deepspeed_clean.snapshot(self._engine, portable=self._choose.random() < 0.3).restore, True)

    def checkpoint(self):
        self._engine.save_checkpoint(folder := self._folder / f"{self._choose.random()}")
        self._note(lambda: self._engine.load_checkpoint(folder), True)

    def save(self):
        deepspeed_clean.save_weights(self._engine, folder := self._folder / f"{self._choose.random()}")
        self._note(lambda: deepspeed_clean.load_weights(self._engine, folder), False)

    def go_back(self):
        if self._ways_back:
            self._choose.choice(self._ways_back)()

    def carry(self):
        for model in (self._model, self._twin):
            model.embed.requires_grad_(), model.layers.requires_grad_()
        point = deepspeed_clean.snapshot(self._engine, portable=True)
        deepspeed_clean.release(self._engine, master=self._choose.random() < 0.5)
        self.compare()
        self._start(*self._choose.choice(KINDS))
        point.restore(into=self._engine)


@pytest.mark.parametrize("ranks", [2])
@pytest.mark.parametrize("seed", range(START, STOP))
def test_an_engine_agrees_with_its_twin(ranks, seed, tmp_path):
    deepspeed_clean.patch()
    pair = Pair(seed, tmp_path)
    calls = [pair.edit, pair.train, pair.fail, pair.go_back] * 3
    calls += [pair.load, pair.stream, pair.compare, pair.evaluate, pair.load_asleep, pair.fail_without_a_block]
    pair.run([*calls, pair.snapshot, pair.checkpoint, pair.save, pair.carry], 50)
    pair.train()
    pair.compare()
