"""Saves, loads and restores of random models, judged by `from_pretrained` and by a twin that had none of them.

A longer run: `TRIP_SEEDS=100:400 pytest -n auto tests/weights/test_round_trips.py`.
"""

import os
import random
import warnings

import peft
import pytest
import torch
import transformers

import deepspeed_clean
from deepspeed_clean import load_weights, save_weights

from rig import families
from rig.families import FAMILIES, assert_same_function, lora, train
from rig.moving import in_files, in_small_pieces
from rig.ranks import from_all
from rig.training import Setup, device

SEEDS = range(*map(int, os.environ.get("TRIP_SEEDS", "0:24").split(":")))
QUANTIZERS = {
    "4-bit": {"load_in_4bit": True},
    "nested 4-bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "8-bit": {"load_in_8bit": True},
}


def head_of(model):
    return next(name for name, module in model.named_modules() if module is model.get_output_embeddings())


def with_trained_norms(base, family):
    model = families.with_lora(family, base)
    for name, param in model.named_parameters():
        param.requires_grad |= "norm" in name.lower()
    return model


def with_two_adapters(base, family):
    model = families.with_lora(family, base)
    model.add_adapter("second", lora(family, r=4))
    model.base_model.set_adapter(["default", "second"])
    return model


def with_ia3(base, family):
    return peft.get_peft_model(base, peft.IA3Config(target_modules=[FAMILIES[family][2]], feedforward_modules=[]))


ADAPTERS = {
    "none": lambda base, family: base,
    "LoRA": lambda base, family: families.with_lora(family, base, lora_alpha=5),
    "rsLoRA": lambda base, family: families.with_lora(family, base, use_rslora=True),
    "DoRA": lambda base, family: families.with_lora(family, base, use_dora=True),
    "saved head": lambda base, family: families.with_lora(family, base, modules_to_save=[head_of(base)]),
    "trained norms": with_trained_norms,
    "two adapters": with_two_adapters,
    "IA3": with_ia3,
    "LoHa": lambda base, family: peft.get_peft_model(base, peft.LoHaConfig(target_modules=[FAMILIES[family][2]])),
}


class Trip:
    """Every rank draws the same."""

    def __init__(self, seed, folder):
        draw, self.folder = random.Random(seed).choice, folder
        # Consecutive seeds go through all families and all adapters.
        self.family, self.adapter = list(FAMILIES)[seed % len(FAMILIES)], list(ADAPTERS)[seed % len(ADAPTERS)]
        can_quantize = self.adapter in ("LoRA", "rsLoRA", "trained norms", "two adapters") and "llama" in self.family
        can_quantize |= self.adapter == "LoRA" and self.family in ("neox", "mixtral")
        self.quantizer = draw([*QUANTIZERS, *[None] * (seed > 24)]) if can_quantize else None
        # ZeRO-3 shards quantized weights only if they are stored as floats, and needs each expert on every rank.
        self.setup = Setup(draw([0, 1, 2] if self.quantizer or self.family == "switch" else [0, 1, 2, 3, 3]), "fp32")
        print(self.family, self.adapter, self.quantizer, self.setup)
        if self.quantizer:
            pytest.importorskip("bitsandbytes")
        self.kind = type(base := families.build(self.family))
        base.save_pretrained(folder / "base")
        from_all()

    def base(self):
        settings = self.quantizer and transformers.BitsAndBytesConfig(**QUANTIZERS[self.quantizer])
        options = {"quantization_config": settings, "device_map": {"": device()}} if settings else {}
        model = self.kind.from_pretrained(self.folder / "base", **options)
        for module in model.modules():
            vars(module).update({"support_avx512bf16_for_cpu": False} if settings else {})  # Its kernel rounds.
        return model

    def start(self, seed=0):
        base = self.base()
        torch.manual_seed(seed)
        return self.setup.start(ADAPTERS[self.adapter](base, self.family)).engine

    def opened(self, folder):
        """The save, as transformers and PEFT read it."""
        if self.adapter == "none":
            return self.kind.from_pretrained(folder).to(device())
        model = peft.PeftModel.from_pretrained(self.base(), folder)
        if self.adapter == "two adapters":
            model.load_adapter(folder / "second", "second")
            model.base_model.set_adapter(["default", "second"])
        return model.to(device())


@pytest.mark.parametrize(("ranks", "seed"), [(1 + seed % 5 // 4, seed) for seed in SEEDS])
@pytest.mark.sample(3, "1-0]")
def test_round_trips(ranks, seed, tmp_path):
    warnings.simplefilter("ignore")
    in_small_pieces(file=100_000)
    trip = Trip(seed, tmp_path)
    twin = trip.start()
    expected = train(twin, range(4))
    deepspeed_clean.release(twin)

    engine = trip.start()
    assert train(engine, range(2)) == expected[:2]
    point = deepspeed_clean.snapshot(engine)
    save_weights(engine, tmp_path / "save")
    assert_same_function(opened := trip.opened(tmp_path / "save"), engine)
    if trip.adapter == "none":
        opened.save_pretrained(tmp_path / "theirs")
        from_all()
        torch.testing.assert_close(in_files(tmp_path / "save"), in_files(tmp_path / "theirs"), rtol=0, atol=0)
    elif trip.adapter not in ("IA3", "LoHa") and trip.quantizer != "8-bit":  # That also rounds its inputs.
        save_weights(engine, tmp_path / "merged", merge_adapters=True)
        assert_same_function(trip.kind.from_pretrained(tmp_path / "merged").to(device()), engine, atol=1e-3)

    train(engine, [7, 8])
    load_weights(engine, tmp_path / "save")
    assert_same_function(engine, opened)
    train(engine, [9])
    point.restore()
    assert train(engine, range(2, 4)) == expected[2:]
    deepspeed_clean.release(engine, weights="device")
    assert_same_function(engine.module, twin.module.to(device()), atol=0)

    other = trip.start(seed=1)
    load_weights(other, tmp_path / "save")
    assert_same_function(other, opened)
