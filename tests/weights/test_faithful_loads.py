"""A load takes what `from_pretrained` or PEFT would, and nothing from before it acts on the new weights."""

import collections
import gc
import json

import deepspeed
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from torch import nn

import deepspeed_clean
from deepspeed_clean import DeepSpeedCleanError, OptionError, RankError, iter_weights, load_weights, save_weights

from rig import training
from rig.families import assert_same_function, build, with_lora
from rig.features import need_to_unpickle
from rig.moving import assert_equal, in_files, in_small_pieces, other_weights, streamed
from rig.setups import over, two_ranks
from rig.training import Setup, batch, device

converts = pytest.mark.skipif(transformers.__version__ < "5", reason="only transformers 5 converts checkpoints")


@converts
def test_transposed_experts_under_the_models_own_names(ranks, tmp_path):
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
    text = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
    text |= {"num_key_value_heads": 2, "moe_intermediate_size": 6, "num_experts": 2, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    saved, model = (transformers.Qwen3VLMoeForConditionalGeneration(config) for _ in range(2))
    published = {name: t.mT.contiguous() if ".experts." in name else t for name, t in saved.state_dict().items()}
    safetensors.torch.save_file(published, tmp_path / "model.safetensors")
    engine, earlier = Setup(3, "fp32").start(model).engine, streamed(model)

    for source in (tmp_path, published, saved.state_dict()):
        load_weights(engine, earlier)
        load_weights(engine, source)
        assert_equal(streamed(engine), dict(saved.state_dict()))


def test_a_source_may_fill_one_numpy_buffer_again_and_again(ranks, tmp_path):
    (saved := build("mixtral", seed=1)).save_pretrained(tmp_path)
    model, buffer = build("mixtral"), torch.from_numpy(np.zeros(2**13, np.float32))
    load_weights(model, ((name, buffer[: t.numel()].view(t.shape).copy_(t)) for name, t in in_files(tmp_path).items()))
    assert_equal(model.state_dict(), saved.state_dict())


@converts
@pytest.mark.parametrize("is_in_memory", [True, False])
def test_an_adapter_with_a_pair_for_each_expert(ranks, tmp_path, is_in_memory):
    pytest.importorskip("peft.utils.transformers_weight_conversion")
    peft.LoraConfig(r=2, target_modules=["w1", "w2", "w3"]).save_pretrained(tmp_path)
    saved = {
        f"base_model.model.model.layers.{layer}.block_sparse_moe.experts.{expert}.{name}.lora_{part}.weight": values
        for layer in range(2)
        for expert in range(2)
        for name in ("w1", "w2", "w3")
        for part, values in (("A", torch.randn(2, 64) / 9), ("B", torch.randn(64, 2) / 9))
    }
    safetensors.torch.save_file(saved, tmp_path / "adapter_model.safetensors")
    engine = Setup(2, "fp32").start(with_lora("mixtral", target_modules=["w1", "w2", "w3"])).engine

    load_weights(engine, saved if is_in_memory else tmp_path)

    assert_same_function(engine, peft.PeftModel.from_pretrained(build("mixtral"), tmp_path).to(device()))


def test_an_adapters_settings_count_where_they_change_its_function(ranks, tmp_path):
    save_weights(saved := with_lora(lora_dropout=0.5, target_modules=".*q_proj").to(device()), tmp_path)
    for name, value in {"lora_alpha": 3, "use_rslora": True, "alpha_pattern": {"q_proj": 1}}.items():
        with pytest.raises(OptionError, match=f"has {name}=.*Nothing was changed"):
            load_weights(with_lora(**{name: value}), tmp_path)
    with pytest.raises(OptionError, match="has init_lora_weights="):
        load_weights(with_lora(init_lora_weights="pissa"), tmp_path)

    model = with_lora(init_lora_weights=True).to(device())
    model.merge_adapter()
    with pytest.raises(OptionError, match="unmerge_adapter"):
        load_weights(model, tmp_path)
    model.unmerge_adapter()
    load_weights(model, tmp_path)
    assert_same_function(model, saved)

    (tmp_path / "adapter_config.json").write_text("{")
    with pytest.raises(OptionError, match="configuration"):
        load_weights(model, tmp_path)


def test_a_folder_that_could_mean_two_things_says_so(ranks, tmp_path):
    need_to_unpickle()
    run = Setup(3).trained()
    save_weights(run.engine, tmp_path)
    first = streamed(run.engine)
    run.train(1)
    run.model.layers[0].requires_grad_(False)
    history = {"losses": collections.defaultdict(list, a=[1.0]), "last": collections.deque([1, 2], 3)}
    run.engine.save_checkpoint(tmp_path, "later", client_state=history)
    second = streamed(run.engine)

    with pytest.raises(OptionError, match=r"both .*model\.safetensors and .*later"):
        load_weights(run.engine, tmp_path)

    for name, expected in (("model.safetensors", first), ("later", second)):
        load_weights(run.engine, tmp_path / name)
        assert_equal(streamed(run.engine), expected)


def test_the_file_that_a_configuration_names_is_taken_and_an_adapter_is_not_passed_over(ranks, tmp_path):
    build("llama").save_pretrained(tmp_path)
    safetensors.torch.save_file(expected := build("llama", seed=1).state_dict(), tmp_path / "other.safetensors")
    config = json.loads((tmp_path / "config.json").read_text()) | {"transformers_weights": "other.safetensors"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    load_weights(model := build("llama"), tmp_path)
    assert_equal(model.state_dict(), expected)

    with_lora().save_pretrained(tmp_path)
    with pytest.raises(OptionError, match="has both"):
        load_weights(model, tmp_path)


def test_a_pytorch_file_cut_at_any_length_is_refused(ranks, tmp_path):
    torch.save(
        (model := nn.Linear(2, 2)).state_dict(), path := tmp_path / "a.bin", _use_new_zipfile_serialization=False
    )
    whole = path.read_bytes()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(OptionError, match=r"a\.bin"):
            load_weights(model, path)


ACCUMULATING = {"gradient_accumulation_steps": 2}
IN_FP32 = {"data_types": {"grad_accum_dtype": "fp32"}}


@over(
    Setup(0, "fp32"),
    Setup(0, "fp16"),
    *(Setup(stage, extra=extra) for stage in (1, 2, 3) for extra in ({}, ACCUMULATING, IN_FP32 | ACCUMULATING)),
    *(Setup(stage, offload="optimizer", extra=extra) for stage in (2, 3) for extra in ({}, ACCUMULATING)),
)
def test_no_earlier_gradient_reaches_the_loaded_weights(ranks, setup):
    """In the twin, each of those backward passes has the gradient zero."""
    results = []
    for factor in (0.0, float("nan")):
        run = setup.trained()
        for takes_the_step in (False, True):
            run.engine.backward(run.engine(batch()) * factor)
            load_weights(run.engine, other_weights())
            if takes_the_step:
                training.step(run.engine)
            run.train(2)
        results.append((streamed(run.engine, master=True), run.engine.skipped_steps))
    assert_equal(*results)


@over(Setup(2), Setup(3))
def test_a_graph_of_the_old_weights_gives_no_gradient(ranks, setup):
    run = setup.trained()
    loss = run.engine(batch())
    load_weights(run.engine, other_weights())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        run.engine.backward(loss)


def test_another_engine_that_trains_a_shared_layer_does_not_undo_the_load(ranks):
    actor = Setup(2).trained()
    critic = nn.Sequential(shared := actor.model.layers[0], nn.Linear(65, 1))
    engine = deepspeed.initialize(model=critic, model_parameters=critic[1].parameters(), config=Setup(2).config())[0]
    load_weights(engine, {name: torch.full_like(tensor, 0.5) for name, tensor in streamed(engine).items()})
    actor.train(1)
    assert (shared.weight - 0.5).abs().max() < 0.03


def test_autocast_forgets_the_old_weights(ranks):
    model, other = (nn.Linear(4, 4).to(device()) for _ in range(2))
    engine, inputs = Setup(0, "fp32").start(model).engine, torch.ones(4, device=device())
    with torch.autocast(device().type):
        model(inputs)
        load_weights(engine, other.state_dict())
        assert torch.equal(model(inputs), other(inputs))


@pytest.mark.parametrize("call", ["restore", "load"])
def test_a_loop_over_the_weights_notices_that_they_were_replaced(ranks, call):
    in_small_pieces()
    run, other = Setup(3).trained(), Setup(3).trained()
    point, loop = deepspeed_clean.snapshot(run.engine), iter(iter_weights(run.engine))
    next(loop)
    load_weights(other.engine, other_weights())
    for _ in range(3):
        next(loop)
    point.restore() if call == "restore" else load_weights(run.engine, other_weights())
    with pytest.raises(DeepSpeedCleanError, match="in the middle of a loop"):
        list(loop)


@two_ranks
@over(Setup(3), Setup(2))
def test_sources_that_differ_anywhere_are_refused(ranks, setup):
    run = setup.trained()
    before = streamed(run.engine)
    for first, second in ((-1, -2), (100, 1124), (3000, 3001)):  # In the remainder, in one column and in one row.
        source = other_weights()
        values = source["embed.weight"].view(-1)
        if dist.get_rank():
            values[[first, second]] = values[[second, first]]
        with pytest.raises(RankError, match="different weights"):
            load_weights(run.engine, source)
    assert_equal(streamed(run.engine), before)


def test_tensors_that_cannot_be_written_in_place_take_their_values(ranks, tmp_path):
    np.save(tmp_path / "table.npy", np.ones(8, "float32"))
    model = nn.Linear(2, 2)
    model.register_buffer("mapped", torch.from_numpy(np.load(tmp_path / "table.npy", mmap_mode="r")))
    model.register_buffer("expanded", torch.arange(4).expand(2, 4))
    with torch.inference_mode():
        model.register_buffer("cached", torch.ones(3))
    source = {name: tensor + 1 for name, tensor in model.state_dict().items()}

    load_weights(model, source)

    assert_equal(dict(model.state_dict()), source)
    assert np.load(tmp_path / "table.npy").tolist() == [1] * 8


def test_an_engine_that_gc_freeze_has_hidden_takes_the_weights(ranks):
    results = []
    for hide in (gc.collect, gc.freeze):
        run = Setup(2).trained()
        hide()
        load_weights(run.model, other_weights())
        results.append(run.train(2))
    assert results[0] == results[1]
