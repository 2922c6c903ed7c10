"""Any sequence of initialize, step, gather, fail, destroy and re-wrap keeps the weights and leaves nothing."""

import contextlib
import os
import warnings

import pytest
import torch
from deepspeed.runtime.zero.partition_parameters import GatheredParameters
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import deepspeed_clean

from rig import state
from rig.setups import one_and_two_ranks
from rig.training import Setup, assert_weights, batch, weights

SETUPS = [*(Setup(stage) for stage in range(4)), Setup(2, offload="optimizer"), Setup(3, offload="both")]
MODES = ["auto", "device", "cpu", "sharded"]


class Planted(Exception):
    pass


def plant(*_):
    raise Planted


class Lifecycle(RuleBasedStateMachine):
    """One model goes through many engines, while a bystander on another model must not notice."""

    def __init__(self):
        super().__init__()
        self.process = state.of_process()
        self.model = Setup(0).model(depth=2).bfloat16()
        self.plain, self.expected = state.of_model(self.model), weights(self.model)
        self.run, self.replaced, self.handles, self.broken = None, [], [], False
        self.bystander, self.losses = Setup(3).start(depth=1), []

    def is_sharded(self):
        return hasattr(self.model.gain, "ds_id")

    @precondition(lambda self: not self.broken)
    @rule(setup=st.sampled_from(SETUPS))
    def initialize(self, setup):
        if self.run and self.run.setup.stage == 3 == setup.stage:
            setup = self.run.setup  # A live ZeRO-3 engine has fixed where the shards are.
        if self.is_sharded() and setup.stage < 3:
            with pytest.raises(deepspeed_clean.NoWeightsError):
                setup.start(self.model)
            return
        self.replaced += [self.run] if self.run else []
        self.run = setup.start(self.model)
        self.handles.append(self.run)

    @precondition(lambda self: self.run and not self.broken)
    @rule()
    def step(self):
        self.run.train(1)
        trained, self.expected = self.expected, weights(self.model)
        assert not torch.equal(trained["layers.0.weight"], self.expected["layers.0.weight"])
        self.losses += self.bystander.train(1)

    @precondition(lambda self: self.run and not self.broken)
    @rule(where=st.sampled_from(["forward", "backward", "between"]))
    def fail(self, where):
        self.broken = True
        with contextlib.suppress(Planted), contextlib.ExitStack() as hooks:
            if where == "forward":
                hooks.enter_context(self.model.norm.register_forward_pre_hook(plant))
            elif where == "backward":
                hooks.enter_context(self.model.layers[1].weight.register_hook(plant))
            self.run.loss = self.run.engine(batch())
            if where == "backward":
                self.run.engine.backward(self.run.loss)

    @precondition(lambda self: self.replaced)
    @rule(full=st.booleans())
    def destroy_a_predecessor(self, full):
        self.replaced[0].engine.destroy(full=full)
        self.replaced = self.replaced[full:]

    @precondition(lambda self: self.run)
    @rule(mode=st.sampled_from(MODES), edit=st.none() | st.integers(1, 9), master=st.booleans())
    def destroy(self, mode, edit, master):
        for older in self.replaced:
            older.engine.destroy(full=True)
        with GatheredParameters(self.model.layers[0].weight, modifier_rank=0, enabled=edit is not None):
            if edit is not None:
                self.model.layers[0].weight.data[0] = self.expected["layers.0.weight"][0] = edit
            self.run.engine.destroy(full=True, weights=mode, master=master and mode != "sharded")
        if not self.is_sharded():
            for tensor in (*self.model.parameters(), self.model.shift):
                tensor.data = tensor.data.bfloat16()
        self.run, self.replaced, self.broken = None, [], False

    @invariant()
    def gathering_gives_the_weights(self):
        found = weights(self.model)
        assert all(torch.equal(found[name], value) for name, value in self.expected.items())

    @invariant()
    def without_an_engine_the_model_is_plain(self):
        if self.run is None and not self.is_sharded():
            state.assert_same(self.plain, state.of_model(self.model))

    def teardown(self):
        deepspeed_clean.release(self.model)
        undisturbed = Setup(3).start(depth=1)
        assert undisturbed.train(len(self.losses)) == self.losses
        for run in (undisturbed, self.bystander):
            run.engine.destroy(full=True)
        assert_weights(self.model, self.expected)
        state.assert_same(self.plain, state.of_model(self.model))
        state.assert_same(self.process, state.of_process())
        assert not any(vars(run.optimizer) for run in self.handles)


@one_and_two_ranks
@pytest.mark.sample(1)
def test_sequences(ranks):
    deepspeed_clean.patch()
    warnings.filterwarnings("ignore", "This model already had")
    # Derandomized, so that the run can be repeated and both ranks take the same steps.
    chosen = settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=int(os.environ.get("SEQUENCES", 20)) // ranks,
        stateful_step_count=16,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Lifecycle, settings=chosen)
