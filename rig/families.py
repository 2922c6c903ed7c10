"""Tiny transformers models of families that save their weights in different ways, and adapters for them."""

import peft
import pytest
import torch
import transformers

from . import training
from .training import device

_DECODER = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_MOE = _DECODER | {"num_key_value_heads": 2, "num_experts_per_tok": 2}
_T5 = {"d_model": 64, "d_kv": 8, "d_ff": 64, "num_heads": 2, "num_layers": 1, "decoder_start_token_id": 0}
_SPARSE = {"num_decoder_layers": 1, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "num_experts": 2}
_NO_NOISE = {"router_jitter_noise": 0.0, "dropout_rate": 0.0}
# The class, its settings, and a linear layer that every pass uses.
FAMILIES = {
    "llama": ("LlamaForCausalLM", _DECODER, "q_proj"),
    "tied llama": ("LlamaForCausalLM", _DECODER | {"tie_word_embeddings": True}, "v_proj"),
    "neox": ("GPTNeoXForCausalLM", _DECODER, "query_key_value"),
    "bert": ("BertForMaskedLM", _DECODER, "query"),
    "t5": ("T5ForConditionalGeneration", _T5, "q"),
    "switch": ("SwitchTransformersForConditionalGeneration", _T5 | _SPARSE | _NO_NOISE, "q"),
    "mixtral": ("MixtralForCausalLM", _MOE | {"num_local_experts": 2}, "q_proj"),
    "qwen3 moe": ("Qwen3MoeForCausalLM", _MOE | {"num_experts": 2, "moe_intermediate_size": 32}, "q_proj"),
}


def build(family, seed=0):
    name, settings, _ = FAMILIES[family]
    if not hasattr(transformers, name):
        pytest.skip(f"this release of transformers lacks {name}")
    if "num_experts_per_tok" in settings and transformers.__version__ >= "5" and torch.__version__ < "2.9":
        pytest.skip("transformers 5 runs experts with a kernel that this release of PyTorch lacks on a CPU")
    torch.manual_seed(seed)
    kind = getattr(transformers, name)
    return kind(kind.config_class(vocab_size=64, **settings))


def lora(family, **settings):
    return peft.LoraConfig(**{"r": 2, "target_modules": [FAMILIES[family][2]], "init_lora_weights": False} | settings)


def with_lora(family="llama", base=None, **settings):
    return peft.get_peft_model(base or build(family), lora(family, **settings))


def tokens(step=0):
    return (torch.arange(12, device=device())[None] * (step + 1)) % 64


def train(engine, steps=(0,)):
    """The losses. Each step has its own batch."""
    engine.train()
    losses = []
    for step in steps:
        loss = engine(input_ids=tokens(step), labels=tokens(step)).loss
        engine.backward(loss)
        training.step(engine)
        losses.append(loss.item())
    return losses


@torch.no_grad()
def logits(model):
    model.eval()
    return model(input_ids=tokens(), labels=tokens()).logits.float()


def assert_same_function(found, expected, atol=1e-4):
    torch.testing.assert_close(logits(found), logits(expected), atol=atol, rtol=0)
