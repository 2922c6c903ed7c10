"""An engine that was rolled back trains on, bit for bit, as one that was left alone."""

import dataclasses
import functools

import deepspeed
import pytest
import torch

import deepspeed_clean
from deepspeed_clean import snapshot

from rig import parallel, training
from rig.moving import assert_equal, other_weights, streamed
from rig.rolling_back import DYNAMIC, Noisy, assert_rolls_back, course, seeded_model, start
from rig.setups import over, two_ranks
from rig.training import Setup
from tests.teardown import test_quantized

SETUPS = [
    (1, Setup(0, "fp32", optimizer="client")),
    (1, Setup(0, "fp16", extra=DYNAMIC)),
    (2, Setup(0)),
    (1, Setup(1)),
    (2, Setup(1, extra={"data_types": {"grad_accum_dtype": "fp32"}})),
    (1, Setup(1, offload="optimizer")),
    (2, Setup(2, "fp16", zero={"overlap_comm": True}, extra=DYNAMIC)),
    (1, Setup(2, "fp32", extra={"data_types": {"grad_accum_dtype": "fp32"}})),
    (2, Setup(2, offload="optimizer", optimizer="native")),
    (1, Setup(2, optimizer="native")),
    (1, Setup(3, "fp32")),
    (1, Setup(3, "fp16", offload="both", optimizer="native", zero={"sub_group_size": 2000}, extra=DYNAMIC)),
    (2, Setup(3, zero={"zero_hpz_partition_size": 2})),
    (2, Setup(3, optimizer="none")),
    (2, Setup(3, optimizer="client")),
]


@pytest.mark.parametrize(("ranks", "setup"), SETUPS, ids=str)
@pytest.mark.sample(1, "none")
def test_before_the_first_step_in_the_middle_of_one_and_after_some(ranks, setup):
    deepspeed_clean.patch()  # For several hpZ models.
    setup = dataclasses.replace(setup, extra=setup.extra | {"gradient_accumulation_steps": 2})
    for before, device in ((0, "cpu"), (3, "device"), (6, "cpu")):
        assert_rolls_back(functools.partial(start, setup), before, device=device)


@over(*(Setup(stage, "fp16", extra={"fp16": DYNAMIC["fp16"] | {"initial_scale_power": 25}}) for stage in (1, 2, 3)))
def test_steps_that_overflow(ranks, setup):
    run, point = assert_rolls_back(functools.partial(start, setup), 2, after=14)
    scale, weights = run.engine.optimizer.loss_scale, streamed(run.engine)
    point.restore(all_generators=True)
    assert run.engine.optimizer.loss_scale > scale
    assert not streamed(run.engine)["norm.bias"].equal(weights["norm.bias"])  # Not every step was skipped.


@over(Setup(2, "fp32", optimizer="native"), Setup(2, "fp32", offload="optimizer", optimizer="native"))
def test_the_native_adams_powers_of_beta(ranks, setup):
    assert_rolls_back(functools.partial(start, setup, width=9), 40, after=3)


OPTIMIZERS = [
    functools.partial(torch.optim.SGD, momentum=0.9),
    functools.partial(torch.optim.RMSprop, momentum=0.5, centered=True),
    torch.optim.NAdam,
]


@over(Setup(0, "fp32", optimizer="none"), Setup(2, optimizer="none"), Setup(3, optimizer="none"))
def test_other_optimizers_with_two_groups_and_a_scheduler_that_the_engine_does_not_know(ranks, setup):
    def start_with(kind):
        model = seeded_model()
        trained = [param for param in model.parameters() if param.requires_grad]
        client = kind([{"params": trained[:3]}, {"params": trained[3:], "lr": 0.03}], lr=0.01)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(client, 7)
        config = setup.config() | {"zero_allow_untested_optimizer": True}
        engine = deepspeed.initialize(model=model, optimizer=client, config=config)[0]
        model.register_forward_hook(lambda *_: scheduler.step())
        return training.Run(Setup(setup.stage, setup.precision), model, engine, engine.optimizer, scheduler, client)

    for kind in OPTIMIZERS:
        for before in (0, 2):
            run, _ = assert_rolls_back(functools.partial(start_with, kind), before, after=3)
            assert run.client.param_groups[0] is run.engine.optimizer.param_groups[0]


@two_ranks
@over(Setup(1), Setup(2), Setup(3))
def test_several_points_in_any_order_and_after_whatever_was_done_between(ranks, setup, tmp_path):
    run, points, expected = start(setup), [], []
    for _ in range(3):
        points.append(snapshot(run.model))
        expected.append(course(run, 2))

    def evaluate():
        with torch.no_grad():
            run.engine.eval()
            run.engine(training.batch())

    def edit():
        with deepspeed.zero.GatheredParameters(list(run.model.parameters()), modifier_rank=0), torch.no_grad():
            run.model.frozen.weight.mul_(3)
            run.model.gain.zero_()
        run.model.layers[0].requires_grad_(False)

    def resume():
        run.engine.save_checkpoint(tmp_path)
        run.engine.load_checkpoint(tmp_path)

    def load():
        weights = other_weights() | {"passes": torch.tensor(77)}
        deepspeed_clean.load_weights(run.engine, weights, reset_optimizer=True)

    for index, detour in zip((2, 0, 1, 2, 1), (evaluate, edit, resume, load, lambda: None), strict=True):
        detour()
        points[index].restore(all_generators=True)
        run.steps = 2 * index
        assert course(run, 2) == expected[index], detour
    assert deepspeed.utils.safe_get_full_optimizer_state(run.model.embed.weight, "exp_avg").any()


@over(Setup(1), Setup(2), Setup(3))
def test_after_a_backward_pass_that_raised(ranks, setup):
    def fail(gradient):
        raise FloatingPointError

    run = start(setup)
    run.train(2)
    point, expected = snapshot(run.engine), course(run, 3)
    hook = run.model.layers[1].register_forward_hook(lambda module, args, output: output.register_hook(fail) and None)
    with pytest.raises(FloatingPointError):
        run.train(1)
    hook.remove()
    point.restore(all_generators=True)
    run.steps = 2
    assert course(run, 3) == expected


def assert_goes_back(engine, train, **options):
    point, weights = snapshot(engine, **options), training.weights(engine.module)
    expected = [train().item() for _ in range(3)]
    assert not all(tensor.equal(weights[name]) for name, tensor in training.weights(engine.module).items())
    point.restore(all_generators=True)
    assert [train().item() for _ in range(3)] == expected
    return point


@two_ranks
@pytest.mark.parametrize("kind", ["pipeline", "experts", "autotp"])
def test_split_models(ranks, kind):
    engine, _, _, train = {
        "pipeline": lambda: parallel.train_pipeline(parallel.PIPELINES[1]),
        "experts": lambda: parallel.train_mixture(2),
        "autotp": parallel.train_autotp,
    }[kind]()
    assert_goes_back(engine, train)


@test_quantized.each_case
def test_quantized_layers(ranks, kind, stage):
    engine = test_quantized.train(model := test_quantized.Adapted(kind), Setup(stage))

    def train():
        engine.backward(loss := engine(test_quantized.inputs()).float().square().mean())
        training.step(engine)
        return loss

    point, small = snapshot(engine), snapshot(engine, trainable_only=True)
    assert point.nbytes - small.nbytes >= test_quantized.WIDTH**2 // 2
    expected = [train().item() for _ in range(2)]
    small.restore(all_generators=True)
    assert [train().item() for _ in range(2)] == expected
    weight = model.base.weight
    getattr(weight, "ds_tensor", getattr(weight, "qdata", weight)).data.zero_()
    point.restore(all_generators=True)
    assert [train().item() for _ in range(2)] == expected


def test_an_engine_that_is_rolled_back_gives_its_weights_to_a_teardown(ranks):
    for stage in (2, 3):
        run = Setup(stage).trained(Noisy())
        point, weights, precise = snapshot(run.engine), streamed(run.engine), streamed(run.engine, master=True)
        run.train(2)
        point.restore(all_generators=True)
        assert run.model.gain.item() == weights["gain"].item()  # ZeRO-3 keeps it whole.
        assert_equal(streamed(run.engine, master=True), precise)
        deepspeed_clean.release(run.engine)
        assert_equal(streamed(run.model), weights)
