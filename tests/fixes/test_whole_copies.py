"""Saving, pickling or copying a running engine's model gives whole, plain weights."""

import copy
import io
import pickle

import deepspeed
import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import deepspeed_clean
from deepspeed_clean.weights import whole

from rig import families, state, training
from rig import hugging_face as hf
from rig.faults import at_all_gather, raising, within
from rig.moving import assert_equal, in_small_pieces
from rig.ranks import from_all
from rig.setups import over, two_ranks
from rig.training import Setup, weights

AT_REST = Setup(3, "fp32", zero={"stage3_param_persistence_threshold": 0})


def through_a_file(thing):
    torch.save(thing, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@two_ranks
@over(
    Setup(0),
    Setup(1, extra={"data_types": {"grad_accum_dtype": "fp32"}}),
    Setup(2),
    Setup(3, offload="both"),
    Setup(3, zero_init=True),
)
def test_a_copy_is_plain_and_the_engine_goes_on_unchanged(ranks, setup):
    expected = setup.trained().train()
    deepspeed_clean.patch()
    run = setup.trained()
    for copier in (copy.deepcopy, through_a_file):
        twin = copier(run.model)
        training.assert_weights(twin, weights(run.model), on=training.device())
        differing = state.changes(state.of_model(Setup(0).model()), state.of_model(twin))
        assert {name for _, name in differing} <= {"_modules", "_parameters", "hooks"}  # Identities, and empty tables.
        assert {type(each._parameters) for each in twin.modules()} == {type(nn.Module()._parameters)}
        assert twin.head.weight is twin.embed.weight
        twin(training.batch()).backward()
    assert len(pickle.dumps(run.model.norm)) < 4000
    assert run.train() == expected


@two_ranks
def test_layers_that_copy_themselves_and_shallow_copies(ranks):
    deepspeed_clean.patch()
    model = AT_REST.model()
    nn.utils.parametrizations.weight_norm(model.layers[0])
    model.memory = nn.GRU(4, 4)
    run = AT_REST.trained(model)
    for layer in (model.layers[0], model.memory):
        twin = copy.deepcopy(layer)
        training.assert_weights(twin, weights(layer))
        assert not any(each._forward_hooks or hasattr(each, "ds_id") for each in twin.modules())
    with torch.no_grad():
        assert copy.copy(model)(training.batch()) == run.engine(training.batch())


@two_ranks
def test_a_quantized_layer_is_copied(ranks):
    bnb = pytest.importorskip("bitsandbytes")
    deepspeed_clean.patch()
    torch.manual_seed(0)
    layer = bnb.nn.Linear4bit(128, 128, False, torch.bfloat16, quant_storage=torch.bfloat16).to(training.device())
    model = nn.Sequential(layer, nn.Linear(128, 128)).to(training.device())
    inputs = torch.randn(2, 128, dtype=torch.bfloat16, device=training.device())
    engine = Setup(3, zero={"stage3_param_persistence_threshold": 0}).start(model).engine
    for copier in (copy.deepcopy, through_a_file):
        twin = copier(model)
        assert not hasattr(twin[0].weight, "ds_id")
        assert torch.equal(twin(inputs), engine(inputs))


@two_ranks
def test_a_state_dict_has_the_weights_however_it_is_read(ranks, tmp_path):
    deepspeed_clean.patch()
    run = Setup(3).trained()
    expected = weights(run.model.layers)
    readers = (
        through_a_file,
        copy.deepcopy,
        lambda found: safetensors.torch.load(safetensors.torch.save(found)),
        lambda found: {name: values.detach().cpu() for name, values in found.items()},
        lambda found: {name: torch.tensor(values.data.tolist()).bfloat16() for name, values in found.items()},
    )
    for read in readers:
        assert_equal(found := dict(read(run.model.layers.state_dict())), expected)
        assert {type(values) for values in found.values()} == {torch.Tensor}
    plain = Setup(0).model().to("meta")
    plain.load_state_dict(run.model.state_dict(), assign=True)
    assert_equal(weights(plain.layers), expected)
    earlier = run.model.layers.state_dict()
    deepspeed_clean.release(run.engine)
    assert_equal(dict(copy.deepcopy(earlier)), expected)


@two_ranks
def test_keys_shapes_and_checkpoints_gather_nothing(ranks, tmp_path):
    def size_of_checkpoint(name):
        Setup(3).trained().engine.save_checkpoint(tmp_path / name)
        return sum(path.stat().st_size for path in (tmp_path / name).rglob(f"*rank_{dist.get_rank()}_*"))

    stock = size_of_checkpoint("stock")
    deepspeed_clean.patch()
    whole.gather = raising(AssertionError)
    assert size_of_checkpoint("ours") == stock
    found = Setup(3).trained().model.state_dict()
    if dist.get_rank() == 0:
        assert {name: each.shape for name, each in found.items()} == {
            name: each.shape for name, each in Setup(0).model().state_dict().items()
        }
        assert "(65, 65)" in repr(found)


@two_ranks
@pytest.mark.parametrize("kind", ["tied llama", "mixtral", "lora", "prompt"])
def test_save_pretrained_writes_the_weights(ranks, kind, tmp_path):
    deepspeed_clean.patch()
    if kind == "lora":
        model = families.with_lora(modules_to_save=["norm"] if peft.__version__ >= "0.20" else None)
    elif kind == "prompt":
        model = peft.get_peft_model(
            families.build("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        )
    else:
        model = families.build(kind)
    run = AT_REST.start(model)
    families.train(run.engine)
    model.save_pretrained(tmp_path / "all")
    model.save_pretrained(tmp_path / "main", is_main_process=dist.get_rank() == 0, state_dict=model.state_dict())
    from_all()
    for folder in (tmp_path / "all", tmp_path / "main"):
        is_adapter = isinstance(model, peft.PeftModel)
        loaded = peft.PeftModel.from_pretrained(families.build("llama"), folder) if is_adapter else hf.load(folder)
        families.assert_same_function(loaded.to(training.device()), run.engine)


@two_ranks
def test_one_rank_alone_is_told_what_to_call_and_training_goes_on(ranks, tmp_path):
    expected = families.train(AT_REST.start(families.build("llama")).engine, range(2))
    deepspeed_clean.patch()
    assert whole.TIMEOUT < 55
    whole.TIMEOUT = 0.5
    engine = AT_REST.start(model := families.build("llama")).engine
    calls = (
        lambda: model.save_pretrained(tmp_path / "alone"),
        lambda: through_a_file(model.state_dict()),
        lambda: safetensors.torch.save(model.state_dict()),
        lambda: copy.deepcopy(model),
        lambda: through_a_file(model),
    )
    for call in calls if dist.get_rank() == 0 else ():
        with within(5), pytest.raises(deepspeed_clean.RankError, match="save_weights"):
            call()
    from_all()
    assert not (tmp_path / "alone").exists()
    assert families.train(engine, range(2)) == expected
    training.assert_weights(copy.deepcopy(model), weights(model))


@two_ranks
def test_an_interrupted_copy_leaves_the_model_as_it_was(ranks):
    expected = AT_REST.trained().train()
    deepspeed_clean.patch()
    run = AT_REST.trained()
    with at_all_gather(2, raising(KeyboardInterrupt)), pytest.raises(KeyboardInterrupt):
        copy.deepcopy(run.model)
    from_all()
    assert not any(param.numel() for param in run.model.layers.parameters())
    assert run.train() == expected


@two_ranks
@pytest.mark.parametrize("is_ema", [False, True])
def test_an_averaged_model_follows_as_it_would_a_plain_one(ranks, is_ema):
    options = {"use_buffers": True, "multi_avg_fn": get_ema_multi_avg_fn(0.5)} if is_ema else {}
    deepspeed_clean.patch()
    in_small_pieces()
    run = AT_REST.trained()
    average, expected = (
        AveragedModel(run.model, **options),
        AveragedModel(Setup(0).model().to(training.device()), **options),
    )
    for _ in range(3):
        run.train(1)
        run.model.shift += 1
        average.update_parameters(run.model)
        expected.update_parameters(copy.deepcopy(run.model))
    assert_equal(dict(average.state_dict()), dict(expected.state_dict()))


@two_ranks
def test_accelerates_recipe_in_which_only_rank_0_has_the_state_dict(ranks, tmp_path):
    deepspeed_clean.patch()
    engine = hf.prepared(accelerator := hf.accelerator(3), model := hf.llama())[0]
    for name, state_dict in (("gathered", accelerator.get_state_dict(engine)), ("none", None)):
        with within(5):
            model.save_pretrained(tmp_path / name, is_main_process=accelerator.is_main_process, state_dict=state_dict)
        from_all()
        assert_equal(safetensors.torch.load_file(tmp_path / name / "model.safetensors"), weights(model))


@two_ranks
def test_a_constructor_may_copy_a_layer_inside_zero_init(ranks):
    deepspeed_clean.patch()
    with deepspeed.zero.Init(config_dict_or_path=AT_REST.config()):
        model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16), 2, enable_nested_tensor=False)
    first, second = map(weights, model.layers)
    assert first["linear1.weight"].shape == (16, 8)
    assert_equal(first, second)


@two_ranks
def test_a_model_that_a_teardown_left_sharded_is_copied_under_its_next_engine(ranks):
    deepspeed_clean.patch()
    run = AT_REST.trained()
    deepspeed_clean.release(run.engine, weights="sharded")
    AT_REST.trained(run.model)
    training.assert_weights(through_a_file(run.model), weights(run.model))
