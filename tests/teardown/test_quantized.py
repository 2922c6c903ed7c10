"""Quantized layers come through a teardown bit for bit, with their scales, or go with all of their memory."""

import gc
import weakref

import deepspeed
import pytest
import torch
from torch import nn

import deepspeed_clean

from rig.setups import one_and_two_ranks, zero2_and_zero3
from rig.training import Setup, device, step, weights

WIDTH = 128


def four_bit(storage, **more):
    bnb = pytest.importorskip("bitsandbytes")
    options = {"quant_type": "nf4", "quant_storage": storage, "compute_dtype": torch.bfloat16}
    return bnb.nn.Linear4bit(WIDTH, WIDTH, bias=False, **options, **more).to(device())


def eight_bit():
    bnb = pytest.importorskip("bitsandbytes")
    return bnb.nn.Linear8bitLt(WIDTH, WIDTH, bias=False, has_fp16_weights=False).to(device())


def torchao():
    ao = pytest.importorskip("torchao.quantization")
    layer = nn.Linear(WIDTH, WIDTH, bias=False, dtype=torch.bfloat16, device=device())
    ao.quantize_(layer, ao.Int8WeightOnlyConfig())
    return layer


LAYERS = {
    "4-bit in bf16": lambda: four_bit(torch.bfloat16),
    "4-bit in uint8": lambda: four_bit(torch.uint8),
    "8-bit": eight_bit,
    "torchao": torchao,
}
CASES = [(kind, stage) for kind in LAYERS for stage in (2, 3) if (kind, stage) != ("torchao", 3)]
each_case = pytest.mark.parametrize(("kind", "stage"), CASES)


class Adapted(nn.Module):
    """A frozen quantized base with a low-rank adapter."""

    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.down, self.up = nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH)  # DeepSpeed takes the first one's dtype.
        self.base = LAYERS[kind]().requires_grad_(False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def inputs(on=None):
    return torch.linspace(-1, 1, 2 * WIDTH).view(2, WIDTH).to(on or device(), torch.bfloat16)


def train(model, setup):
    # DeepSpeed cannot move or broadcast a torchao tensor, so that layer joins the model afterwards.
    late = {name: layer for name, layer in model.named_children() if hasattr(getattr(layer, "weight", None), "qdata")}
    model._modules.update(dict.fromkeys(late))
    engine = deepspeed.initialize(model=model, config=setup.config())[0]
    model._modules.update(late)
    engine.backward(engine(inputs()).float().square().mean())
    step(engine)
    return engine


def raw(tensor):
    return getattr(tensor, "qdata", tensor).detach().cpu().contiguous().view(torch.uint8)


def side_tensors(layer):
    states = [getattr(layer.weight, "quant_state", None), getattr(layer, "state", None)]
    return [value for state in states if state for value in vars(state).values() if torch.is_tensor(value)]


@one_and_two_ranks
@each_case
def test_the_base_keeps_its_bytes_in_every_mode(ranks, kind, stage):
    deepspeed_clean.patch()
    for modes, master in ((["cpu"], True), (["sharded", "device"], True), (["cpu"], False), (["device"], False)):
        model = Adapted(kind)
        packed, output = raw(model.base.weight).clone(), model.base(inputs())
        engine = train(model, Setup(stage))

        for mode in modes:
            report = deepspeed_clean.release(model, weights=mode, master=master)

        assert repr(engine) == "<destroyed DeepSpeedEngine>" and not report.survivors
        assert torch.equal(raw(model.base.weight), packed)
        assert model.up.weight.dtype == (torch.float32 if master else torch.bfloat16)
        places = {tensor.device for tensor in (model.base.weight, model.up.weight, *side_tensors(model.base))}
        assert places == {torch.device("cpu") if mode == "cpu" else device()}
        assert torch.equal(model.base.to(device())(inputs()), output)


@each_case
def test_discarding_frees_the_base_and_its_scales(ranks, kind, stage):
    model = Adapted(kind)
    engine = train(model, Setup(stage))
    with deepspeed.zero.GatheredParameters([model.base.weight]):
        tensors = [getattr(model.base.weight, "qdata", model.base.weight), *side_tensors(model.base)]
        storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors if tensor.numel() > 1]
    del tensors
    gc.disable()

    report = deepspeed_clean.release(engine, weights="discard")

    assert [storage() is None for storage in storages] == [True] * len(storages)
    assert (report.survivors, report.weights_bytes) == ((), 0)


@zero2_and_zero3
def test_an_8_bit_weight_that_the_caller_holds_keeps_its_scales(ranks, stage):
    model = Adapted("8-bit")
    held, output = model.base.weight, model.base(inputs())

    deepspeed_clean.release(train(model, Setup(stage)), weights="discard")

    other = eight_bit()
    other.weight = held
    assert torch.equal(other(inputs()), output)


def test_an_engine_of_another_precision_does_not_cast_packed_shards(ranks):
    deepspeed_clean.patch()
    model = Adapted("4-bit in bf16")
    packed = raw(model.base.weight).clone()
    train(model, Setup(3)).destroy(full=True, weights="sharded")

    deepspeed.initialize(model=model, config=Setup(3, "fp16").config())[0].destroy(full=True)

    assert torch.equal(raw(model.base.weight), packed)


@one_and_two_ranks
@zero2_and_zero3
def test_qlora(ranks, stage):
    import peft

    base = nn.Sequential(four_bit(torch.bfloat16), nn.Tanh(), four_bit(torch.bfloat16))
    base.is_loaded_in_4bit = True
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["0", "2"], init_lora_weights=False))
    engine = train(model, Setup(stage))
    trained = weights(model)
    with torch.no_grad():
        output = engine(inputs())

    deepspeed_clean.release(engine, master=True, weights="device")

    for name, param in model.named_parameters():
        assert param.dtype == (torch.float32 if "lora" in name else torch.bfloat16)
        assert torch.equal(raw(param.data.bfloat16()), raw(trained[name])), name
    assert torch.allclose(model(inputs()).float(), output.float(), atol=0.05)


@torch.no_grad()
def evaluated(model):
    model.eval()
    return model(inputs())


@one_and_two_ranks
@pytest.mark.parametrize("kind", ["4-bit in bf16", "4-bit in uint8"])
def test_evaluating_does_not_reorder_a_sharded_4_bit_weight(ranks, kind):
    deepspeed_clean.patch()
    model = Adapted(kind)
    model.base.support_avx512bf16_for_cpu = True  # As on a CPU that has those instructions.
    packed = raw(model.base.weight).clone()
    engine = train(model, Setup(3))
    output = engine(inputs()).detach()

    assert torch.equal(evaluated(engine), output) and torch.equal(evaluated(engine), output)
    assert torch.equal(raw(dict(deepspeed_clean.iter_weights(engine))["base.weight"]), packed)
    deepspeed_clean.release(engine, weights="device")

    assert torch.equal(model.train()(inputs()), output)
    assert model.base.support_avx512bf16_for_cpu


def repack(layer):
    """What evaluating does on a CPU with AVX512-BF16."""
    convert = getattr(pytest.importorskip("bitsandbytes.functional"), "_convert_weight_packed_for_cpu", None)
    if device().type != "cpu" or convert is None:
        pytest.skip("bitsandbytes does not repack here")
    layer.support_avx512bf16_for_cpu = False
    with deepspeed.zero.GatheredParameters([layer.weight]):
        layer.weight.data = convert(layer.weight.data, layer.weight.quant_state)[0]


@zero2_and_zero3
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_weight_that_bitsandbytes_has_reordered_is_repaired_or_refused(ranks, tmp_path, stage, is_nested):
    model = Adapted("4-bit in bf16")
    model.base = four_bit(torch.bfloat16, compress_statistics=is_nested).requires_grad_(False)
    engine = train(model, Setup(stage))
    expected = engine(inputs()).detach()
    repack(model.base)

    if stage == 3:
        with pytest.raises(deepspeed_clean.OptionError, match=r"has repacked"):
            deepspeed_clean.save_weights(engine, tmp_path)
        deepspeed_clean.release(engine)
    deepspeed_clean.save_weights(model, tmp_path)
    deepspeed_clean.load_weights(model, tmp_path)

    torch.testing.assert_close(model(inputs()), expected, atol=0.03, rtol=0)


@one_and_two_ranks
def test_releasing_everything_keeps_a_quantized_policy_and_drops_its_reference(ranks):
    policy, reference = Adapted("4-bit in bf16"), Adapted("4-bit in bf16")
    engine, _ = train(policy, Setup(3)), train(reference, Setup(3))
    packed, output = weights(policy)["base.weight"], engine(inputs()).detach()

    deepspeed_clean.release(weights={policy: "device", reference: "discard"})

    assert torch.equal(raw(policy.base.weight), raw(packed))
    assert torch.equal(policy(inputs()), output)
    assert not reference.base.weight.numel()
