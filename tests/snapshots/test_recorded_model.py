"""A restore gives back the model that was recorded, or refuses."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import deepspeed_clean
from deepspeed_clean import OptionError, snapshot

from rig import hugging_face as hf
from rig.families import logits, train, with_lora
from rig.moving import Scaled, assert_equal, streamed
from rig.setups import zero2_and_zero3
from rig.training import Setup, device

SURGERY = {
    "removed": lambda model: delattr(model, "frozen"),
    "replaced": lambda model: setattr(model, "norm", nn.Identity()),
    "reordered": lambda model: model.layers.insert(0, model.layers.pop(1)),
    "added": lambda model: model.layers.append(nn.Tanh()),
    "pruned": lambda model: prune.l1_unstructured(model.frozen, "weight", 0.5),
    "parametrized": lambda model: parametrizations.weight_norm(model.frozen),
    "untied": lambda model: setattr(model.head, "weight", nn.Parameter(model.head.weight.clone())),
}


def test_a_model_with_other_layers_is_refused(ranks):
    for surgery in SURGERY.values():
        run = Setup(2).trained()
        point = snapshot(run.engine)
        run.train(1)
        surgery(run.model)
        changed = streamed(run.engine)
        with pytest.raises(OptionError, match=r"no longer the one in the snapshot: '\w.*Nothing was changed"):
            point.restore()
        assert_equal(streamed(run.engine), changed)


def test_a_merge_goes_back_and_an_unload_is_refused(ranks):
    train(engine := Setup(2, "fp32").start(model := with_lora()).engine)
    expected, point = logits(engine), snapshot(engine)
    model.merge_adapter()
    model.config.num_hidden_layers = 1
    point.restore()
    assert torch.equal(logits(engine), expected)
    model.merge_and_unload()
    with pytest.raises(OptionError, match="has been replaced"):
        point.restore()


class RunningMean:
    def __init__(self):
        self.mean, self.count = np.zeros(()), 0


class Tunable(nn.Module):
    offset = 0.0

    def __init__(self):
        super().__init__()
        self.linear, self.scaled, self.activation = nn.Linear(4, 4), Scaled(), torch.tanh
        self.mask, self.table, self.gains = torch.ones(4, device=device()), np.ones(4, "float32"), [1.0, {"b": 2.0}]
        self.settings, self.statistics = SimpleNamespace(power=2), RunningMean()

    def forward(self, x):
        x = x - float(self.statistics.mean) + self.statistics.count
        hidden = self.scaled(self.activation(self.linear(x))) * self.mask * torch.tensor(self.table, device=x.device)
        return (hidden * self.gains[0] * self.gains[1]["b"] + self.offset) ** self.settings.power


EDITS = [
    lambda model: setattr(model, "offset", 1.0),
    lambda model: setattr(model, "activation", torch.sin),
    lambda model: setattr(model, "forward", torch.neg),
    lambda model: setattr(model.settings, "power", 3),
    lambda model: model.statistics.mean.fill(1),
    lambda model: setattr(model.statistics, "count", 1),
    lambda model: model.mask.mul_(2),
    lambda model: model.table.fill(3),
    lambda model: model.gains[1].update(b=5.0),
    lambda model: model.scaled.set_extra_state(4.0),
]


@zero2_and_zero3
def test_plain_attributes_and_extra_state_go_back_and_hooks_stay(ranks, stage):
    engine, inputs = Setup(stage, "fp32").start(model := Tunable()).engine, torch.ones(4, device=device())
    point, calls = snapshot(engine), []
    model.linear.handle = model.linear.register_forward_hook(lambda *_: calls.append(None))
    with torch.no_grad():
        expected = engine(inputs)
        for edit in EDITS:
            edit(model)
            assert not torch.equal(engine(inputs), expected)
            calls.clear()
            point.restore()
            assert torch.equal(engine(inputs), expected) and calls


def test_another_engines_optimizer_stays_although_the_model_refers_to_it(ranks):
    run, other = Setup(2).trained(), Setup(2).trained()
    run.model.others = [other.optimizer, other.engine, other]
    point = snapshot(run.engine)
    other.train(1)
    expected = streamed(other.engine, master=True)
    point.restore()
    assert_equal(streamed(other.engine, master=True), expected)
    assert other.scheduler.last_batch_iteration == run.scheduler.last_batch_iteration + 1


def test_a_table_that_is_mapped_read_only_is_not_written(ranks, tmp_path):
    np.save(tmp_path / "table.npy", np.ones(8, "float32"))
    run = Setup(2, "fp32").trained()
    run.model.register_buffer("table", torch.from_numpy(np.load(tmp_path / "table.npy", mmap_mode="r")))
    point = snapshot(run.engine)
    run.model.table = torch.zeros(8)
    for _ in range(2):
        point.restore()
        assert run.model.table.tolist() == [1] * 8
    run.model.table = torch.from_numpy(np.load(tmp_path / "table.npy", mmap_mode="r"))
    snapshot(run.engine).restore()


class HalvingScheduler:
    """As in timm, it derives from none of PyTorch's."""

    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, 0

    def step(self):
        self.count += 1


def test_every_scheduler_on_the_optimizer_goes_back(ranks):
    run, other = Setup(2, optimizer="client").trained(), Setup(2, optimizer="client").trained()
    second = torch.optim.lr_scheduler.ExponentialLR(run.client, 0.5)
    third, unrelated = HalvingScheduler(run.optimizer), HalvingScheduler(other.optimizer)
    point = snapshot(run.engine)
    for scheduler in (second, third, unrelated):
        scheduler.step()
    point.restore()
    assert (second.last_epoch, third.count, unrelated.count) == (0, 0, 1)


def test_an_accelerator_goes_back_to_its_place_in_the_accumulation(ranks):
    accelerator = hf.accelerator(2)
    engine = hf.prepared(accelerator, hf.llama())[0]
    accelerator.gradient_accumulation_steps = 2
    point, courses = snapshot(engine), []
    for _ in range(2):
        courses.append([])
        for _ in range(3):
            with accelerator.accumulate(engine):
                courses[-1].append((accelerator.step, accelerator.sync_gradients))
        point.restore()
    assert courses[0] == courses[1] == [(1, False), (2, True), (3, False)]


def test_pythons_and_numpys_generators_go_back_only_if_asked(ranks):
    point = deepspeed_clean.snapshot(Setup(2).trained().engine)

    def draws(**options):
        point.restore(**options)
        return random.random(), np.random.rand(), torch.rand(()).item()

    first, second, again = draws(), draws(), draws(all_generators=True)
    assert [one == other for one, other in zip(first, second, strict=True)] == [False, False, True]
    assert again == first
