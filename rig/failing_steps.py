"""What the tests of `recoverable` share: steps with faults at chosen points, and a twin that has none."""

import contextlib
import hashlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import deepspeed_clean
from deepspeed_clean import StepFailedError, recoverable

from . import training

# Small buckets, so that a step has many collectives, and some of them are in flight at most points.
BUSY = {"reduce_bucket_size": 5000, "stage3_prefetch_bucket_size": 5000, "stage3_max_reuse_distance": 0}


class Stateful(training.Net):
    """Draws from PyTorch's generator, changes one buffer in place, and replaces another."""

    def __init__(self, **sizes):
        super().__init__(**sizes)
        self.dropout = nn.Dropout(0.2)
        self.register_buffer("passes", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(()))
        self.norm.register_forward_hook(lambda module, args, output: self.dropout(output))

    def forward(self, tokens):
        self.passes = self.passes + 1
        loss = super().forward(tokens) * (1 + self.mean.item() / 10 + self.passes.item() / 100)
        self.mean.lerp_(loss.detach().to(self.mean), 0.5)
        return loss


def start(setup, wrap=lambda model: model, **sizes):
    training.work_around_gloo()
    torch.manual_seed(0)
    return setup.start(wrap(Stateful(**sizes)))


def one_step(run, between=lambda: None):
    """All micro-batches of the run's next step. Returns their losses."""
    engine, losses = run.engine, []
    for _ in range(engine.gradient_accumulation_steps()):
        run.loss = engine(training.batch(engine.micro_steps))
        between()
        engine.backward(run.loss)
        losses.append(run.loss.item())
        with torch.no_grad():
            engine.step()
    return losses


def state_of(run):
    """Needs every rank. Read in DeepSpeed's own way."""
    engine, digest = run.engine, hashlib.sha256()
    moments = [
        value
        for state in getattr(engine.optimizer, "optimizer", engine.optimizer).state.values()
        for _, value in sorted(state.items())
    ]
    for tensor in (*training.weights(run.model).values(), *run.model.buffers(), *moments, torch.get_rng_state()):
        digest.update(torch.as_tensor(tensor).detach().double().cpu().numpy().tobytes())
    counters = [getattr(engine, name) for name in ("global_steps", "global_samples", "micro_steps", "skipped_steps")]
    scale = getattr(engine.optimizer, "cur_scale", None) if engine.fp16_enabled() else None
    return digest.hexdigest(), counters, engine.get_lr(), scale


def undisturbed(make, steps, step=one_step):
    """The losses of each step, and the state at the end, of a run that has no block."""
    run = make()
    found = [step(run) for _ in range(steps)], state_of(run)
    deepspeed_clean.release(run.engine, weights="discard")
    return found


class AtOperator(TorchDispatchMode):
    """Raises in place of the operator with this number, in either pass. It counts those before the update begins."""

    def __init__(self, number=None, error=torch.OutOfMemoryError):
        super().__init__()
        self.number, self.error, self.count, self.has_fired, self.is_armed = number, error, 0, False, True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if self.is_armed and operator.namespace == "aten":
            self.count += 1
            if self.count == self.number:
                self.has_fired = True
                raise self.error("planted")
        return operator(*args, **(kwargs or {}))

    @contextlib.contextmanager
    def on(self, engine):
        optimizer = getattr(engine.optimizer, "optimizer", engine.optimizer)
        with optimizer.register_step_pre_hook(lambda *_: setattr(self, "is_armed", False)), self:
            yield self


@contextlib.contextmanager
def failing(run, ranks, **options):
    """A block that must fail because of these ranks. Yields pytest's record of the error."""
    with pytest.raises(StepFailedError) as caught, recoverable(run.engine, timeout=60, **options):
        yield caught
    assert caught.value.ranks == ranks, caught.value


def on_ranks(*ranks, error=torch.OutOfMemoryError):
    def action(*_):
        if dist.get_rank() in ranks:
            raise error("planted")

    return action


def in_backward(module, action):
    """Run the action when the gradient of the module's output arrives."""
    return module.register_forward_hook(lambda _, __, output: output.register_hook(action) and None)
