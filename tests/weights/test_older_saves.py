"""The folders that earlier releases wrote still load."""

import shutil
from pathlib import Path

import pytest
import torch

from deepspeed_clean import load_weights, save_weights

from rig.moving import assert_equal, streamed
from rig.training import Setup
from tests.saved import make_weights

SAVES = sorted(Path(make_weights.__file__).parent.glob("weights-*"))


@pytest.mark.parametrize("name", ["mixtral", "adapters", "llama"])
@pytest.mark.parametrize("saves", SAVES, ids=lambda path: path.name)
def test_it_loads_and_can_be_saved_over(ranks, tmp_path, saves, name):
    expected = torch.load(saves / f"{name}.pt", weights_only=True)
    folder = shutil.copytree(saves / name, tmp_path / name)
    for _ in range(2):
        engine = Setup(3, "fp32").start(make_weights.MODELS[name]()).engine

        assert load_weights(engine, folder) == ([], [])

        found = streamed(engine)
        found.setdefault("lm_head.weight", found.get("model.embed_tokens.weight"))
        assert_equal({key: found[key] for key in expected}, expected)
        save_weights(engine, folder)
