"""A portable snapshot carries a run into a new engine. DeepSpeed's own accessors are the oracle."""

import gc
import itertools
import weakref

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

import deepspeed_clean
from deepspeed_clean import DeepSpeedCleanError, DestroyedError, OptionError, RankError, release, snapshot
from deepspeed_clean.shards import resharding

from rig import measure, training
from rig.failing_steps import Stateful, one_step, start, state_of, undisturbed
from rig.faults import at_all_gather, raising
from rig.measure import MIB
from rig.rolling_back import DYNAMIC
from rig.setups import over, two_ranks
from rig.training import Setup

MOMENTS = ("exp_avg", "exp_avg_sq")


def whole_state(run):
    """Needs every rank. Each trained parameter's master weights and moments, and every weight."""
    found = {(name, "weight"): weight for name, weight in training.weights(run.model).items()}
    wrapper = run.engine.optimizer
    trained = {name: param for name, param in run.model.named_parameters() if param.requires_grad}
    for name, param in trained.items():
        if run.setup.stage:
            values = [safe_get_full_fp32_param(param), *(safe_get_full_optimizer_state(param, key) for key in MOMENTS)]
        elif run.setup.precision == "fp32":
            values = [param, *(wrapper.state[param][key] for key in MOMENTS)]
        else:
            copies = dict(
                zip(itertools.chain(*wrapper.fp16_groups), itertools.chain(*wrapper.fp32_groups), strict=True)
            )
            values = [copies[param], *(wrapper.optimizer.state[copies[param]][key] for key in MOMENTS)]
        found.update(
            {(name, key): each.detach().cpu().clone() for key, each in zip(("master", *MOMENTS), values, strict=True)}
        )
    return found


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        assert torch.equal(found[key], values), key


def other_model(**sizes):
    torch.manual_seed(1)
    return Stateful(**sizes)


@pytest.mark.parametrize("ranks", [3])
@pytest.mark.parametrize("source", range(4))
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_between_every_pair_of_stages_the_moments_are_exact(ranks, source, precision):
    resharding.BUCKET_BYTES = 30_000
    run = start(Setup(source, precision))
    run.train(3)
    expected, rates, point = whole_state(run), run.engine.get_lr(), snapshot(run.engine, portable=True)
    passes = run.model.passes.item()
    release(run.engine, weights="discard")
    for stage in range(4):
        new = Setup(stage, precision, zero={"reduce_bucket_size": 7000, "sub_group_size": 9000}).start(other_model())
        assert point.restore(into=new.engine) == []
        assert_same(whole_state(new), expected)
        assert (new.engine.global_steps, new.engine.get_lr(), new.model.passes.item()) == (3, rates, passes)
        new.train(1)


@two_ranks
@over(
    Setup(0, "fp32", optimizer="client"),
    Setup(0, "fp16", extra=DYNAMIC),
    Setup(1, extra={"data_types": {"grad_accum_dtype": "fp32"}, "gradient_accumulation_steps": 2}),
    Setup(2, "fp16", optimizer="client", extra=DYNAMIC),
    Setup(2, offload="optimizer", optimizer="native"),
    Setup(3, "fp16", extra=DYNAMIC),
    Setup(3, offload="both", optimizer="native"),
)
def test_into_an_engine_of_the_same_kind_training_goes_on_bit_for_bit(ranks, setup):
    expected = undisturbed(lambda: start(setup), 8)
    run = start(setup)
    losses, point = [one_step(run) for _ in range(5)], snapshot(run.engine, portable=True)
    release(run.engine)
    for model in (run.model, other_model()):
        new = setup.start(model)
        one_step(new)
        point.restore(into=model)
        assert (losses + [one_step(new) for _ in range(3)], state_of(new)) == expected
    point.restore(into=new.engine)
    assert one_step(new) == expected[0][5]


@two_ranks
def test_offload_and_the_native_implementation_of_adam(ranks):
    run = start(Setup(3))
    run.train(3)
    expected, point = whole_state(run), snapshot(run.engine, portable=True)
    run.train(1)
    stepped = whole_state(run)
    new = Setup(2, offload="optimizer", optimizer="native").start(other_model())
    point.restore(into=new.engine)
    assert_same(whole_state(new), expected)
    new.steps = 3
    new.train(1)
    for (name, key), values in whole_state(
        new
    ).items():  # A wrong count of steps would show in the size of the update.
        assert key != "master" or torch.allclose(values, stepped[name, key], atol=3e-4), name
    back = Setup(3).start(other_model())
    snapshot(new.engine, portable=True).restore(into=back.engine)
    assert_same(whole_state(back), whole_state(new))


def grouped(
    setup,
    model,
    *groups,
    scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
    kind=torch.optim.AdamW,
):
    """Each group is a test of a name, and a learning rate."""
    named = [(name, param) for name, param in model.named_parameters() if param.requires_grad]
    optimizer = kind([{"params": [param for name, param in named if test(name)], "lr": rate} for test, rate in groups])
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=optimizer,
        lr_scheduler=scheduler,
        config=setup.config() | {"zero_allow_untested_optimizer": True},
    )
    return training.Run(setup, model, engine, None, None, optimizer)


@two_ranks
@pytest.mark.parametrize("stage", [1, 3])
def test_unfrozen_layers_start_afresh_and_new_groups_keep_their_base_rates(ranks, stage):
    run = grouped(Setup(2, optimizer="client"), other_model(), (bool, 0.01))
    run.train(2)
    expected, point = whole_state(run), snapshot(run.engine, portable=True)
    release(run.engine)
    run.model.frozen.requires_grad_(True)
    new = grouped(
        Setup(stage, optimizer="client"),
        run.model,
        (lambda name: name == "frozen.weight", 0.04),
        (lambda name: "bias" in name, 0.02),
        (lambda name: "bias" not in name and name != "frozen.weight", 0.01),
    )
    assert point.restore(into=new.engine) == ["frozen.weight", "frozen.bias"]
    assert new.engine.get_lr() == new.engine.lr_scheduler.get_last_lr() == [0.01, 0.005, 0.0025]
    for name, param in run.model.named_parameters():
        if name != "frozen.weight":
            moment = safe_get_full_optimizer_state(param, "exp_avg").cpu()
            assert torch.equal(moment, expected.get((name, "exp_avg"), torch.zeros_like(moment)))
    new.train(1)
    assert sorted(int(state["step"]) for state in new.client.state.values()) == [1, 3, 3]
    assert new.engine.get_lr() == [0.005, 0.0025, 0.00125]
    merged = grouped(Setup(2, optimizer="client"), other_model().requires_grad_(), (bool, 0.01))
    with pytest.raises(OptionError, match="different numbers of steps"):
        snapshot(new.engine, portable=True).restore(into=merged.engine)


def test_momentum_of_another_optimizer_and_weights_in_another_order(ranks):
    def make(stage):
        torch.manual_seed(stage)
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 5, 2))
        kind = lambda groups: torch.optim.SGD(groups, momentum=0.9)  # noqa: E731
        run = grouped(Setup(stage, "fp32", optimizer="client"), model, (bool, 0.1), scheduler=None, kind=kind)
        if stage == 0:  # DeepSpeed could not broadcast them.
            model.to(memory_format=torch.channels_last)
        return run

    def step(run):
        run.engine.backward(
            run.engine(torch.linspace(0, 1, 48, device=training.device()).view(1, 3, 4, 4)).square().mean()
        )
        run.engine.step()
        return training.weights(run.model)["0.weight"]

    run = make(0)
    step(run)
    for stage in (2, 0):
        snapshot(run.engine, portable=True).restore(into=(new := make(stage)).engine)
        assert torch.allclose(step(new), step(run), atol=1e-6)
        run = new


@two_ranks
def test_each_mismatch_is_refused_with_nothing_changed(ranks):
    run = start(Setup(2))
    run.train(2)
    point, untied, frozen = snapshot(run.engine, portable=True), other_model(), other_model()
    untied.head.weight = torch.nn.Parameter(untied.head.weight.clone())
    frozen.norm.requires_grad_(False)
    amsgrad = {"optimizer": {"type": "AdamW", "params": {"torch_adam": True, "amsgrad": True}}}
    for message, new in {
        "model lacks 'layers.2.bias'": Setup(3).start(other_model(depth=2)),
        "snapshot lacks 'head.weight'": Setup(3).start(untied),
        r"\[65\].* in the snapshot, and .*\[64\]": Setup(3).start(other_model(width=64)),
        "torch.float32 in the model": Setup(3, "fp32").start(other_model()),
        "does not train 'norm.weight'": Setup(3).start(frozen),
        "schedulers": Setup(3, optimizer="client").start(other_model()),
        "keeps 'max_exp_avg_sq'": Setup(3, extra=amsgrad).start(other_model()),
        "optimizer is SGD": grouped(Setup(3, optimizer="client"), other_model(), (bool, 0.1), kind=torch.optim.SGD),
    }.items():
        before = state_of(new)
        with pytest.raises(OptionError, match=f"{message}.*Nothing was changed"):
            point.restore(into=new.engine)
        assert state_of(new) == before
    with pytest.raises(OptionError, match="portable=True"):
        snapshot(run.engine).restore(into=new.engine)
    with pytest.raises(RankError, match="different snapshots"):
        [point, snapshot(run.engine, portable=True)][dist.get_rank()].restore()
    run.engine.backward(run.engine(training.batch()))
    with pytest.raises(OptionError, match="Finish the step"):
        snapshot(run.engine, portable=True)
    release(run.engine)
    with pytest.raises(DestroyedError, match="into="):
        point.restore()


@two_ranks
def test_quantized_weights_must_be_the_same(ranks):
    from tests.teardown import test_quantized as q

    engine = q.train(q.Adapted("4-bit in bf16"), Setup(2))
    point, expected = snapshot(engine, portable=True), engine(q.inputs())
    assert snapshot(engine, trainable_only=True, portable=True).nbytes < point.nbytes
    new = deepspeed.initialize(model=q.Adapted("4-bit in bf16"), config=Setup(3).config())[0]
    point.restore(into=new)
    assert torch.equal(new(q.inputs()), expected)
    different = q.Adapted("4-bit in bf16")
    different.base = q.four_bit(torch.bfloat16).requires_grad_(False)
    with pytest.raises(OptionError, match="quantized weights are not those"):
        point.restore(into=deepspeed.initialize(model=different, config=Setup(3).config())[0])


@two_ranks
def test_an_interrupted_restore_cannot_be_trained_on_and_can_be_repeated(ranks):
    resharding.BUCKET_BYTES = 30_000
    run = start(Setup(2))
    run.train(2)
    point, new = snapshot(run.engine, portable=True), Setup(3).start(other_model())
    interrupt = raising(KeyboardInterrupt) if dist.get_rank() else lambda: None
    with at_all_gather(3, interrupt), pytest.raises(KeyboardInterrupt if dist.get_rank() else RankError):
        point.restore(into=new.engine)
    with pytest.raises(DeepSpeedCleanError, match="partly restored"):
        new.train(1)
    with pytest.raises(OptionError, match="cut short"):
        deepspeed_clean.iter_weights(new.engine)
    point.restore(into=new.engine)
    assert_same(whole_state(new), whole_state(run))
    new.train(1)


@two_ranks
def test_it_keeps_no_engine_and_a_rank_holds_its_share_and_a_few_buckets(ranks):
    resharding.BUCKET_BYTES = MIB
    deepspeed_clean.patch()
    run = Setup(2).trained(width=1500, depth=2)
    count = sum(param.numel() for param in run.model.parameters() if param.requires_grad)
    point, references = (
        snapshot(run.engine, portable=True),
        [weakref.ref(each) for each in (run.engine, run.model.gain)],
    )
    assert point.nbytes < 1.01 * (12 * count / 2 + 2 * 1501 * 1500)
    release(run.engine, weights="discard")
    del run
    gc.collect()
    assert not any(reference() is not None for reference in references)
    new = Setup(3).trained(width=1500, depth=2)
    before, levels = measure.live(), []
    with at_all_gather(0, None) as gathers, pytest.MonkeyPatch.context() as patch:
        original = resharding._pairs
        patch.setattr(resharding, "_pairs", lambda *args: levels.append(measure.level()) or original(*args))
        point.restore(into=new.engine)
    assert len(gathers) > 10 and max(levels) - before < 5 * MIB


def test_another_engine_that_trains_a_shared_layer_does_not_undo_the_restore(ranks):
    run = start(Setup(2))
    run.train(2)
    point, new, other = snapshot(run.engine, portable=True), other_model(), other_model()
    other.norm = new.norm
    new, config = Setup(0).start(new), Setup(0, optimizer="client").config()
    engine = deepspeed.initialize(model=other, optimizer=torch.optim.SGD(other.parameters(), 0.0), config=config)[0]
    point.restore(into=new.engine)
    engine.backward(engine(training.batch()))
    engine.step()
    assert torch.equal(new.model.norm.weight, run.model.norm.weight)
