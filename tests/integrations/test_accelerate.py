"""`release(accelerator)`."""

import gc
import pickle

import accelerate
import pytest
import safetensors.torch
import torch

import deepspeed_clean
from deepspeed_clean import NoWeightsError

from rig import hugging_face as hf
from rig.leaks import mib_per_run
from rig.setups import zero2_and_zero3
from rig.training import assert_weights, weights


@zero2_and_zero3
@pytest.mark.parametrize("reuse", [True, False], ids=["one accelerator", "a new one"])
@pytest.mark.sample(1)
def test_repeated_prepare_leaves_only_the_weights(ranks, stage, reuse):
    shared = hf.accelerator(stage) if reuse else None

    def run(release=True):
        accelerator, model = shared or hf.accelerator(stage), hf.llama()
        handles = hf.prepared(accelerator, model)
        assert handles[0].zero_optimization_stage() == stage
        deepspeed_clean.release(accelerator) if release else accelerator.free_memory()
        return (accelerator, handles), [model]

    assert mib_per_run(run) < 1
    assert hf.process_state() == set()
    if reuse:
        assert mib_per_run(lambda: run(release=False), runs=1) > 10


@zero2_and_zero3
def test_a_model_known_only_through_its_engine_is_kept(ranks, stage, tmp_path):
    accelerator = hf.accelerator(stage)
    model = hf.llama()
    model.original_forward = model.forward  # Many libraries leave such a cycle.
    model, *_ = hf.prepared(accelerator, model)
    trained = weights(model.module)

    deepspeed_clean.release(accelerator)
    gc.collect()

    assert_weights(accelerator.unwrap_model(model), trained)
    accelerator.wait_for_everyone()
    accelerator.save_model(accelerator.unwrap_model(model), tmp_path)
    saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert all(torch.equal(saved[name], weight) for name, weight in trained.items())


def test_shards_are_not_saved_as_empty_tensors(ranks):
    accelerator, model = hf.accelerator(3), hf.llama()
    engine, *_ = hf.prepared(accelerator, model)
    deepspeed_clean.release(accelerator, weights="sharded")
    for handle in (engine, model):
        with pytest.raises(NoWeightsError):
            accelerator.get_state_dict(handle)


def test_every_engine_is_released_whichever_plugin_made_it(ranks):
    plugins = {"student": hf.plugin(2), "teacher": hf.plugin(3)}
    accelerator = accelerate.Accelerator(deepspeed_plugins=plugins, mixed_precision="bf16")
    student = hf.llama()
    hf.prepared(accelerator, student)
    accelerator.state.select_deepspeed_plugin("teacher")
    teacher = hf.llama(seed=1)
    accelerator.prepare(teacher)
    expected = weights(student), weights(teacher)

    report = deepspeed_clean.release(accelerator)

    assert "Also released a ZeRO-3 engine" in str(report)
    assert report.weights_bytes >= sum(weight.nbytes for each in expected for weight in each.values())
    assert_weights(student, expected[0])
    assert_weights(teacher, expected[1])
    assert hf.process_state() == set()


@pytest.mark.parametrize("mode", ["auto", "discard"])
def test_an_engine_that_free_memory_forgot_is_released_and_keeps_its_weights(ranks, mode):
    accelerator, model = hf.accelerator(3), hf.llama()
    engine, *_ = hf.prepared(accelerator, model)
    trained = weights(model)
    accelerator.free_memory()

    deepspeed_clean.release(accelerator, weights=mode)

    assert "destroyed" in repr(engine)
    if mode == "discard":
        deepspeed_clean.release(model)
    assert_weights(model, trained)


def test_another_accelerator_goes_on_training(ranks):
    first, second = hf.accelerator(3), accelerate.Accelerator()
    hf.prepared(first, hf.llama())
    engine, *_ = hf.prepared(second, hf.llama())
    before = weights(engine.module)

    deepspeed_clean.release(first, weights="discard")
    tokens = hf.rows(1)[0]["input_ids"][None].to(engine.device)
    second.backward(engine(tokens, labels=tokens).loss)

    assert not torch.equal(weights(engine.module)["lm_head.weight"], before["lm_head.weight"])
    deepspeed_clean.release(second)
    assert hf.process_state() == set()
    assert accelerate.Accelerator().distributed_type != "DEEPSPEED"


def test_an_accelerator_without_engines_says_so(ranks):
    accelerator = accelerate.Accelerator()
    assert "holds no engine" in str(deepspeed_clean.release(accelerator))
    assert accelerator.distributed_type == accelerate.Accelerator().distributed_type


def test_a_released_accelerator_can_be_pickled(ranks):
    accelerator = hf.accelerator(2)
    hf.prepared(accelerator, hf.llama())
    deepspeed_clean.release(accelerator)
    copy = pickle.loads(pickle.dumps(accelerator))
    assert hf.prepared(copy, hf.llama())[0].zero_optimization_stage() == 2
