"""A save has all that was trained, replaces the earlier one as a whole, and loads as the same function."""

import errno
import json
import os
import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import deepspeed_clean
from deepspeed_clean import OptionError, SaveError, iter_weights, load_weights, save_weights
from deepspeed_clean.weights import folders

from rig import hugging_face as hf
from rig.families import assert_same_function, build, lora, train, with_lora
from rig.features import need_to_unpickle
from rig.moving import Scaled, assert_equal, in_files, in_small_pieces, streamed
from rig.ranks import from_all
from rig.setups import two_ranks
from rig.training import Setup, device


def with_two_adapters():
    model = with_lora()
    model.add_adapter("second", lora("llama"))
    return model


def test_running_statistics_and_a_layer_that_was_frozen_since_are_saved_with_the_adapter(ranks, tmp_path):
    def model():
        torch.manual_seed(0)
        base = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
        return peft.get_peft_model(base, peft.LoraConfig(target_modules=["0"])).to(device())

    (trained := model()).base_model.model[2].requires_grad_(True)
    engine, inputs = Setup(2, "fp32").start(trained).engine, torch.randn(4, 8, device=device())
    engine.backward(engine(inputs).square().mean())
    engine.step()
    trained.base_model.model[2].requires_grad_(False)

    save_weights(engine, tmp_path / "first")
    load_weights(second := model(), tmp_path / "first")
    save_weights(second, tmp_path / "second")  # Here the head has been frozen all along.

    (third := model()).load_adapter(tmp_path / "second", "default")
    assert torch.equal(third.eval()(inputs), trained.eval()(inputs))
    assert not any("base_layer" in name for name in in_files(tmp_path / "second"))


def test_a_head_is_saved_beside_an_adapter_that_transformers_added(ranks, tmp_path):
    build("llama").save_pretrained(tmp_path / "base")
    (model := hf.load(tmp_path / "base")).add_adapter(lora("llama"))
    model.lm_head.requires_grad_(True)
    train(engine := Setup(3, "fp32").start(model).engine)

    save_weights(engine, tmp_path / "save")

    assert_same_function(loaded := hf.load(tmp_path / "save").to(device()), engine)
    train(engine)
    load_weights(engine, tmp_path / "save")
    assert_same_function(engine, loaded)


def test_a_trained_weight_with_an_adapter_merged_in_and_a_base_with_pefts_layers_are_refused(ranks, tmp_path):
    model = with_lora()
    with pytest.raises(OptionError, match="fill at random"):
        save_weights(model.get_base_model(), tmp_path)
    model.requires_grad_(True).merge_adapter()
    with pytest.raises(OptionError, match="unmerge_adapter"):
        save_weights(model, tmp_path)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("scale", [torch.tensor([0.1, 0.7]), {"by": (2.0, torch.ones(2))}], ids=["tensor", "dict"])
def test_extra_state_is_saved_streamed_and_loaded(ranks, tmp_path, scale):
    need_to_unpickle()
    in_small_pieces(file=100)
    engines = [Setup(3).start(nn.Sequential(nn.Linear(8, 8), Scaled())).engine for _ in range(2)]
    saved, loaded = (engine.module[1] for engine in engines)
    saved.scale = scale
    save_weights(engines[0], tmp_path / "save", dtype=torch.float16)
    engines[0].save_checkpoint(tmp_path / "checkpoint")

    for source in (tmp_path / "save", tmp_path / "checkpoint", iter_weights(engines[0])):
        loaded.scale = torch.zeros(1)
        assert load_weights(engines[1], source) == ([], [])
        assert_equal(loaded.scale, scale)

    saved.scale = open
    with pytest.raises(OptionError, match=r"1\._extra_state"):
        save_weights(engines[0], tmp_path / "save")
    loaded.scale = 3.0
    assert load_weights(engines[1], streamed(engines[1])).missing_keys == ["1._extra_state"]


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_an_unknown_quantizer_keeps_its_scales_and_its_configuration(ranks, tmp_path, dtype):
    model = build("llama")
    layer = model.model.layers[0].mlp.up_proj
    layer.weight = nn.Parameter(layer.weight.to(dtype), requires_grad=False)
    layer.scale = nn.Parameter(torch.full((64,), 0.0123))
    model.config.quantization_config = {"quant_method": "of the future"}

    save_weights(model, tmp_path, dtype=torch.bfloat16)

    assert_equal(in_files(tmp_path)["model.layers.0.mlp.up_proj.scale"], layer.scale.data)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"] == {
        "quant_method": "of the future"
    }
    with pytest.raises(OptionError, match="cannot merge"):
        iter_weights(with_lora(base=model), merge_adapters=True)


def test_a_cast_makes_no_infinity(ranks, tmp_path):
    model = nn.Linear(2, 2)
    model.register_buffer("mask", torch.tensor([torch.finfo(torch.float32).min, -torch.inf, 1.0]))
    save_weights(model, tmp_path, dtype=torch.bfloat16)
    earlier = in_files(tmp_path)
    assert earlier["mask"].tolist() == [torch.finfo(torch.bfloat16).min, -torch.inf, 1.0]
    for dtype in (torch.float16, torch.float8_e4m3fn):
        with pytest.raises(OptionError, match="'mask' has values that are too large"):
            save_weights(model, tmp_path, dtype=dtype)
    assert_equal(in_files(tmp_path), earlier)


@pytest.mark.parametrize("family", ["t5", "switch"])
def test_untying_keeps_the_logits(ranks, tmp_path, family):
    model = with_lora(family, modules_to_save=["lm_head"])
    model.base_model.model.lm_head.modules_to_save["default"].weight.data.mul_(2)
    if transformers.__version__ < "5":
        with pytest.raises(OptionError, match="change its logits"):
            save_weights(model, tmp_path, merge_adapters=True)
    else:
        save_weights(model.to(device()), tmp_path, merge_adapters=True)
        assert_same_function(type(model.get_base_model()).from_pretrained(tmp_path).to(device()), model, atol=1e-3)


def test_what_an_earlier_save_had_goes_and_other_files_stay(ranks, tmp_path):
    save_weights(with_lora(), tmp_path / "adapters" / "best")
    with_lora().save_pretrained(tmp_path / "adapters" / "checkpoint-1")
    save_weights(with_two_adapters(), tmp_path / "adapters")
    save_weights(with_lora(), tmp_path / "adapters")
    assert set(os.listdir(tmp_path / "adapters")) == {"best", "checkpoint-1", folders.ADAPTER, folders.ADAPTER_CONFIG}
    assert (tmp_path / "adapters" / "best" / folders.ADAPTER).exists()

    (model := build("llama")).config.transformers_weights = "elsewhere.safetensors"
    save_weights(model, tmp_path / "model")
    assert_equal(hf.load(tmp_path / "model").state_dict(), model.state_dict())
    (tmp_path / "model" / "notes.json").touch()
    save_weights(model.model, tmp_path / "model")
    assert set(os.listdir(tmp_path / "model")) == {"notes.json", "config.json", folders.SINGLE, folders.INDEX}
    save_weights(model.lm_head, tmp_path / "model")
    assert set(os.listdir(tmp_path / "model")) == {"notes.json", folders.SINGLE, folders.INDEX}


def test_an_adapter_goes_beside_its_own_base_model_and_no_other(ranks, tmp_path):
    build("llama").save_pretrained(tmp_path / "base")
    model = with_lora(base=hf.load(tmp_path / "base"))
    save_weights(model, tmp_path / "merged", merge_adapters=True)
    with pytest.raises(OptionError, match="has a whole model"):
        save_weights(model, tmp_path / "merged")

    save_weights(model, tmp_path / "base")

    assert load_weights(model, tmp_path / "base") == ([], [])
    for name in ("base", "merged"):
        assert_same_function(hf.load(tmp_path / name).to(device()), model.to(device()))


def contents(folder):
    """What a reader finds, by the files that it would open."""
    found = {name: (folder / name).read_text() for name in ("config.json",) if (folder / name).exists()}
    for path in (folder / folders.ADAPTER, folder / "second" / folders.ADAPTER, folder / folders.SINGLE):
        found[str(path.relative_to(folder))] = path.exists() and path.read_bytes()
    if not found[folders.SINGLE] and (folder / folders.INDEX).exists():
        shards = json.loads((folder / folders.INDEX).read_text())["weight_map"].values()
        found["shards"] = [safetensors.torch.load_file(folder / name).popitem()[1].tolist() for name in shards]
    return found


CHANGES = {
    "a larger vocabulary": (lambda: build("llama"), lambda: hf.llama()),
    "one adapter fewer": (with_two_adapters, lambda: with_lora(r=4)),
    "two adapters": (with_two_adapters, lambda: with_two_adapters().bfloat16()),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.sample(1)
def test_a_kill_at_any_point_leaves_all_of_one_save(ranks, tmp_path, change):
    in_small_pieces(file=2**22)
    (earlier, new), folder, seen = (make() for make in CHANGES[change]), tmp_path / "save", []
    save_weights(earlier, folder)
    seen.append(contents(folder))

    def observed(original):
        def call(*args, **kwargs):
            original(*args, **kwargs)
            seen.append(contents(folder))
            os.system(f"cp -a '{folder}' '{tmp_path}/killed{len(seen)}'")

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in ((os, "replace"), (type(folder), "unlink")):
            patch.setattr(owner, name, observed(getattr(owner, name)))
        save_weights(new, folder)

    is_new = [each == contents(folder) for each in seen]
    assert is_new == sorted(is_new) and not is_new[0]
    assert all(each == seen[0] for each in seen[: is_new.index(True)])
    for killed in tmp_path.glob("killed*"):
        found = contents(killed)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SaveError):  # It clears up, and then finds no room.
            patch.setattr(shutil, "disk_usage", lambda path, usage=shutil.disk_usage: usage(path)._replace(free=0))
            save_weights(new, killed)
        assert contents(killed) == found
        assert not any(path.is_symlink() or path.name.startswith(".") for path in killed.rglob("*"))


def test_a_file_system_without_links_takes_a_save_and_a_second_job_is_refused(ranks, tmp_path):
    def unsupported(*args, **kwargs):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    save_weights(build("llama"), tmp_path)
    os.link = unsupported
    save_weights(model := build("neox"), tmp_path)
    with folders.locked(tmp_path), pytest.raises(SaveError, match="another job"):
        save_weights(build("llama"), tmp_path)
    assert_equal(hf.load(tmp_path).state_dict(), model.state_dict())


@two_ranks
@pytest.mark.parametrize("mode", ["cpu", "rank0"])
def test_rank_0_saves_a_released_model_with_or_without_the_others(ranks, tmp_path, mode):
    run = Setup(3).trained()
    expected = streamed(run.engine)
    deepspeed_clean.release(run.engine, weights=mode)

    save_weights(run.model, tmp_path / "together", timeout=60)
    assert_equal(in_files(tmp_path / "together"), expected)
    with pytest.raises((SaveError, deepspeed_clean.RankError), match="exists"):
        save_weights(run.model, tmp_path / "together" / folders.INDEX, timeout=60)
    if torch.distributed.get_rank() == 0:
        save_weights(run.model, tmp_path / "alone", timeout=60)
    from_all()
    assert_equal(in_files(tmp_path / "alone"), expected)
