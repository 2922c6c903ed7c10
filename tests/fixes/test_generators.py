"""The fixes for engines beside a vLLM that need none to be tested."""

import types

import pytest
import torch
import torch.distributed as dist

import deepspeed_clean
from deepspeed_clean import RankError

from rig import families
from rig.setups import over, two_ranks
from rig.training import Setup


@two_ranks
def test_trls_sync_gives_the_same_bits_with_one_layer_of_a_peft_model_whole_at_a_time(ranks):
    module = pytest.importorskip("trl.generation.vllm_generation")
    model = families.with_lora(target_modules=["q_proj", "embed_tokens"], modules_to_save=["lm_head"])
    Setup(3, zero={"stage3_param_persistence_threshold": 0}).start(model)
    generation, plugin = object.__new__(module.VLLMGeneration), types.SimpleNamespace(zero_stage=3)
    generation.model = model
    generation._dist = module.DistributedBackend(
        types.SimpleNamespace(state=types.SimpleNamespace(deepspeed_plugin=plugin))
    )

    def sync():
        sent, levels = {}, []
        for name, values in generation._iter_named_params():
            sent[name] = values.clone()
            levels.append(sum(param.numel() for param in model.parameters()))
        return sent, max(levels)

    expected, whole = sync()
    deepspeed_clean.patch()
    found, peak = sync()
    assert list(found) == list(expected) and all(torch.equal(found[name], expected[name]) for name in found)
    assert peak < 1.1 * 64 * 64 < whole / 10


@over(Setup(2), Setup(3))
def test_a_step_after_the_default_group_has_gone_says_so(ranks, setup):
    deepspeed_clean.patch()
    run = setup.trained()
    tokens = torch.zeros(4, dtype=torch.int64, device=run.engine.device)
    dist.destroy_process_group()
    with pytest.raises(RankError, match=r"process group has been destroyed.*init_process_group"):
        run.engine.backward(run.engine(tokens))
