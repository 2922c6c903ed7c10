"""Pipeline, expert and tensor parallelism, and hpZ. After each, a plain engine starts."""

import copy
import functools
import gc
import weakref

import pytest
import torch
import transformers

import deepspeed_clean

from rig import measure
from rig.features import need_module
from rig.kinds import WIDTH, assert_plain_after, assert_released, inputs
from rig.leaks import warm_up
from rig.parallel import PIPELINES, train_autotp, train_mixture, train_pipeline
from rig.setups import one_and_two_ranks, over, two_ranks
from rig.training import Setup, assert_weights, batch, masters, step, weights


@one_and_two_ranks
@over(*PIPELINES)
@pytest.mark.sample(2)
def test_pipeline(ranks, setup):
    note = "pipeline parallelism" if ranks > 1 else None
    model, trained = assert_released(lambda: train_pipeline(setup), note=note)
    assert_weights(copy.deepcopy(model), trained)
    resources = measure.resources()

    engine, _, loss, _ = train_pipeline(setup, model)
    assert loss.isfinite()
    assert measure.resources()["groups"] > resources["groups"]
    if ranks > 1:
        with pytest.raises(deepspeed_clean.OptionError, match="pipeline parallelism keeps a part"):
            engine.destroy(full=True, weights="rank0")
    engine.destroy(full=True, master=True)

    assert measure.resources() == resources


def test_a_dropped_pipeline_engine_is_collected(ranks):
    deepspeed_clean.patch()
    optimizer = weakref.ref(train_pipeline(PIPELINES[1])[0].optimizer)
    gc.collect()
    assert optimizer() is None


@pytest.mark.parametrize(("ranks", "ep_size"), [(1, 1), (2, 1), (2, 2)])
def test_mixture_of_experts(ranks, ep_size):
    train = functools.partial(train_mixture, ep_size)
    model, trained = assert_released(train, note="expert parallelism" if ep_size > 1 else None)

    assert all(
        vars(param).keys() == {"allreduce", "group_name"} for param in model.experts.deepspeed_moe.experts.parameters()
    )
    if ep_size == 1:
        assert_weights(copy.deepcopy(model), trained)
    assert model(inputs()).isfinite()
    engine, *_ = train(model)
    expected = masters(model)
    engine.destroy(full=True, master=True)
    assert_weights(model, expected)


@two_ranks
def test_autotp(ranks):
    model, _ = assert_released(train_autotp, note="tensor parallelism")

    assert model.layers[0].up_proj.weight.shape == (2 * WIDTH, WIDTH)
    assert model(inputs()).isfinite().all()


@two_ranks
def test_hpz(ranks):
    warm_up(Setup(3))
    groups = measure.resources()["groups"]
    assert_plain_after(Setup(3, zero={"zero_hpz_partition_size": 2}))
    assert measure.resources()["groups"] == groups


def autoep(stage, size):
    need_module("deepspeed.module_inject.auto_ep")
    experts = {"enabled": True, "autoep_size": size, "preset_model": "mixtral", "use_grouped_mm": False}
    return Setup(stage, extra={"expert_parallel": experts})


def train_mixtral(setup, model=None):
    """Returns the engine, and the loss before and after its one step."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_local_experts": 4}
    config = transformers.MixtralConfig(vocab_size=101, num_attention_heads=2, num_key_value_heads=2, **sizes)
    engine = setup.start(model or transformers.MixtralForCausalLM(config)).engine
    tokens = batch(size=32)[None]
    loss = engine(tokens, labels=tokens).loss
    engine.backward(loss)
    step(engine)
    with torch.no_grad():
        return engine, loss.item(), engine(tokens, labels=tokens).loss.item()


@pytest.mark.parametrize(
    ("ranks", "size", "stage", "mode"), [(1, 1, 2, "auto"), (2, 2, 2, "auto"), (2, 2, 3, "sharded"), (2, 2, 3, "auto")]
)
def test_an_autoep_model_starts_again_where_it_stopped(ranks, size, stage, mode):
    deepspeed_clean.patch()
    engine, _, last_loss = train_mixtral(autoep(stage, size))
    model, trained = engine.module, weights(engine.module)
    engine.destroy(full=True, weights=mode)
    if size > 1 and mode == "auto":
        with pytest.raises(deepspeed_clean.OptionError, match="among 2 rank"):
            autoep(stage, 1).start(model)
        assert_weights(model, trained)

    engine, first_loss, next_loss = train_mixtral(autoep(stage, size), model)

    assert first_loss == pytest.approx(last_loss, rel=1e-3) and next_loss < first_loss
    engine.destroy(full=True)
    experts = {name: param.cpu() for name, param in model.named_parameters() if ".experts." in name}
    assert all(p.shape == trained[name].shape and not p.equal(trained[name]) for name, p in experts.items())
